"""Follows each operation of a process group from its launch to its end.

Each backend of a group is a lane (``lanes``), with a ledger of its operations (``ledger``).
``hooks`` hear of each launch, and ``traffic`` writes the ledgers and the threads' ``open_calls``.
A launch notes its arguments as ``terms`` and its stack as one of ``trails``; a ``routine`` one does
little else. The rest cover what that misses: ``recorder`` for launches from C++, ``indirect`` for
waits that bypass ``Work.wait``, and ``graphs`` and ``replays`` for device graphs.
"""
