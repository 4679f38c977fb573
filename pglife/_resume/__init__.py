"""Records on disk: what they are called, what they hold, and how that gets there and back."""
