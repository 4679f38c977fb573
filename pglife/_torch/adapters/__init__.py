"""One adapter for each kind of backend. Nothing outside this package knows a backend by name."""
