"""The user's own ways to end a stage early: signal handlers, time limits, events and stop files.

A stage that has ended so has not finished, and its next run must not find the request again.
``requests.py`` is the way in for a stage, and ``loop_exits.py`` for its ``keep`` loop.
"""
