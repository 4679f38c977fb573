"""The process and its world. This package hands the core its real store, threads and groups."""
