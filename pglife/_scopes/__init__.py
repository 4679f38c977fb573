"""What users hold: world, stage, split, group, ddp, lockstep, spawn."""
