"""Callbacks for other libraries' trainers, in a module for each library.

Each module imports its library, so ``import pglife`` imports none of them.
"""
