"""What training libraries remember about the default group. Stale, it gives wrong results."""
