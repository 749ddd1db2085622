"""What is kept on disk: checkpoints, snapshots and verdicts."""
