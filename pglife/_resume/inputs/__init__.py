"""The inputs of a call: what a record notes of them, and how a later run compares them."""
