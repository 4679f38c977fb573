"""The ``pglife`` command."""
