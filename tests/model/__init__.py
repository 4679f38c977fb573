"""A made-up accelerator and its backend, on which the generic adapter is tested."""
