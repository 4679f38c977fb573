"""The ``pglife`` command. ``main.py`` parses its arguments, and calls each subcommand's module."""
