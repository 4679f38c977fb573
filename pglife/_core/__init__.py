"""The protocol between ranks.

This package imports no torch, socket, thread or clock. It is handed those through ``ports``, so
that the simulator can drive the same code. Begin with ``life``.
"""
