"""Follows the saves of ``torch.distributed.checkpoint``, and keeps them whole."""
