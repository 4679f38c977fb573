"""Follows each operation of a group from its launch to its end."""
