"""``pglife run``: a command whose Python processes are protected."""
