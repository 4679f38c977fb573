"""A run's folder: its layout, how a record is committed there, and which job may use it.

Only ``checkpoint_files.py`` imports torch, so that the command line starts quickly.
"""
