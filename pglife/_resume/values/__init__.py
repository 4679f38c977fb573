"""Looking at the values that code reaches: their digests, and the objects in them.

``anatomy.py`` takes any value apart, and ``digest.py`` hashes the parts. A *mark* is a cheaper
digest that only shows a change within one process. A *node* (``nodes.py``) notices that an object
has changed, and a *holder* (``holders.py``) saves it and loads it in place.
"""
