"""What a scope sets up in torch, and undoes: its groups, devices and background work."""
