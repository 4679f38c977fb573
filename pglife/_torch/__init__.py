"""All that pglife needs to know of torch's internals, including every private torch name.

The code here takes callbacks, and never a ``Stage``.
"""
