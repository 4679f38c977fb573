"""A model of NCCL, not NCCL: its behaviour, on a device that is made of threads."""
