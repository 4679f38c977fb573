"""What a job leaves on disk about itself: its events, the reports of its failures, and a timeline.

``job_history.py`` is the writing side, and ``jobs.py`` reads it all back for ``pglife status``.
"""
