"""Reading a record outside any job, as ``pglife.load`` and ``pglife records export`` do.

``entries.py`` reads and checks single tensors, ``items.py`` unpickles an item without the objects
of the run, ``plain.py`` makes ordinary state dicts of that, and ``contents.py`` gives them names.
"""
