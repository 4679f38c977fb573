"""``pglife records``: accept, drop, prune and export. Only the last imports torch."""
