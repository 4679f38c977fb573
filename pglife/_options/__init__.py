"""The options of stages and worlds, which are checked before anything is created.

``options.py`` declares them, with the means in ``declaring.py`` and the checks in
``validation.py``.
"""
