"""How a process finds its rank and its devices, and how the ranks of a job meet.

``locating`` works out a ``Placement`` from the arguments and the launcher's variables. ``meeting``
then brings the ranks together at one store, and gives each a ``Session``.
"""
