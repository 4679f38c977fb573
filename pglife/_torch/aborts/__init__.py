"""Aborting a group on a device, without letting the garbage that this leaves reach the user.

Calls on a device only enqueue. An abort ends the collective that the queue is stuck in, and
everything behind it then runs on its unfinished result: the optimizer's step, the copy for a
checkpoint, the ``.item()`` that a thread is blocked in. So an abort is first only requested
(``abort.py``), and the queue stays stuck, as in plain torch. ``_monitor/release`` lets it go
once it has arranged for blocked threads to raise (``interruption.py``), and for tensors that
change to refuse use (``garbage.py``).
"""
