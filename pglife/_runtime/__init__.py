"""An open world: hands the core a real store, real threads and torch's groups."""
