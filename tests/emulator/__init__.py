"""Stand-ins for CUDA and NCCL, on which torch's CUDA build runs without a GPU.

This is not a GPU. docs/contributing.md says what it can and cannot show.
"""
