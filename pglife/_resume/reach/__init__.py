"""What a piece of code can reach by name, read from its bytecode.

The modules build on each other. ``instructions.py`` spells bytecode alike for all versions of
Python, ``flow.py`` finds its control flow, and ``uses.py`` the names that it reads.
``attributes.py`` follows those to live values, and ``roots.py`` lists them for the inventory.
"""
