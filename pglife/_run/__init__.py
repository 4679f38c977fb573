"""``pglife run``, which runs a command and protects every Python process under it."""
