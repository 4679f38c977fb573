"""What pglife needs of Linux and CPython: threads, timers and signals. It imports no torch."""
