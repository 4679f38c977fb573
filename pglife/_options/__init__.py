"""The options of stages and worlds, which are checked before anything is created."""
