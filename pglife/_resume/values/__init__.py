"""Looking at the values that code reaches: their digests, and the objects in them."""
