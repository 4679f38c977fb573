"""The inputs of a call: what a record notes of them, and how a later run compares them.

``kinds.py`` defines an input, and ``comparison.py`` compares two sets of them. The other modules
make the inputs that stand for files and seeds. Those for values and code come from
``inventory.py``.
"""
