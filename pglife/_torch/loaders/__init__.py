"""Follows data loaders: their workers and their samplers."""
