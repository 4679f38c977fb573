"""The remedies, each as one rule: a pure function that knows one mistake and its evidence.

A rule returns its remedy if the evidence shows its mistake, and otherwise "". Its docstring says
what that evidence is. ``advice`` lists the rules. ``tests/test_advice.py`` runs each on the
recorded evidence of every mistake, so a new rule needs a recording of its own.
"""
