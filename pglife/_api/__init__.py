"""What users hold: checks its arguments, and calls the core."""
