"""This package serves the parts of a job: the teams of ``map``, shared results and ``transfer``."""
