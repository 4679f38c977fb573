"""Names what torch imports late, for code that must not import torch itself."""

# torch imports this at the first DDP wrapper or optimizer, which takes over a second.
SLOW = "torch._dynamo"
