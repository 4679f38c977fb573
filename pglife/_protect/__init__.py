"""This package protects an unedited script, for ``pglife.protect`` and ``pglife run``."""
