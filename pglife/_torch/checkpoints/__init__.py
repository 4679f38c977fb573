"""Patches ``torch.distributed.checkpoint`` so that its saves work inside stages.

``saves.py`` tracks asynchronous saves, ``shards.py`` refuses a checkpoint that lacks some ranks'
shards, and ``save_errors.py`` lets the ranks tell each other of an error.
"""
