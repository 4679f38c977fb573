"""The life of a stage and the protocol between ranks, with no torch, socket, thread or clock."""
