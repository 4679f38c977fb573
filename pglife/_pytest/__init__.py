"""The pytest plugin, which runs a test on several ranks. Loading it imports no torch.

``plugin.py`` is what pytest loads, and it registers a runner if any test is distributed. As a rule
that is ``remote.py``, which sends each such test to a pool of ranks (``pool.py``) and merges their
reports (``results.py``). Each of those ranks is a pytest session of its own (``rank.py``), in which
``staging.py`` puts a stage around the test. Under a launcher pytest is already one of the ranks,
and the runner is ``launched.py``.
"""
