"""Every name that pglife replaces in torch, Python or a library. ``table`` lists them all."""
