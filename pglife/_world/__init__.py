"""This package runs a process's world, and hands the core its real store, threads and groups."""
