"""Protection of an unedited script, as ``protect`` and ``pglife run`` give it."""
