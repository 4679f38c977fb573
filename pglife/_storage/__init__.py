"""Files on a local disk, a network mount or an object store, behind one small interface."""
