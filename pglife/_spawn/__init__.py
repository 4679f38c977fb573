"""Ranks that pglife starts itself."""
