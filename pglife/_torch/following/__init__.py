"""Follows each operation of a process group from its launch to its end.

Each backend of a group is a lane (``lanes``), with a ledger of its operations (``ledger``).
``traffic`` writes the ledgers and notes which threads wait, and ``terms`` reads what each call
was given. A launch notes its stack as one of ``trails``. The rest cover what that misses:
``recorder`` for launches from C++, ``indirect`` for waits that bypass ``Work.wait``, and ``graphs``
and ``replays`` for device graphs.
"""
