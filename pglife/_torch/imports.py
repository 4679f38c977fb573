"""What torch imports late. This file imports no torch."""

SLOW = "torch._dynamo"  # at the first DDP or optimizer, and in over a second
