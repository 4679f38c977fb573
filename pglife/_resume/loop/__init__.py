"""The loop with ``keep``: what it saves, when, and how a later run finds its place again."""
