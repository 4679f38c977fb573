"""Ranks that pglife starts itself, for ``pglife.spawn`` and for the pytest plugin."""
