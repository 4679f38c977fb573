"""How ranks agree: meetings, verdicts, liveness, diagnosis and reports."""
