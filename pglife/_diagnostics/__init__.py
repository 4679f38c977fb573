"""From snapshots to a diagnosis, and from a diagnosis to text."""
