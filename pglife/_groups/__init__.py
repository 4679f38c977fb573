"""This package sets a scope up in torch and undoes that. Start with ``owned.py``."""
