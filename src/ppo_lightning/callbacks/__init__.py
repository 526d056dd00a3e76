"""What a run writes and shows: checkpoints, logs and progress."""
