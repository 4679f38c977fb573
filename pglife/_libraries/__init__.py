"""The state of other libraries that a stage must reset. ``notifying.py`` is the way in."""
