"""The state of other libraries that a stage must reset, with a file for each library."""
