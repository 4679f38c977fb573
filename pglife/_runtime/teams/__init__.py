"""What crosses from one set of ranks to another: results, weights, and the items of a map."""
