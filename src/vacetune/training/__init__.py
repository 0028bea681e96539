"""The training loop and what it needs: batches, the step, the optimizer, sharding, checkpoints and logging."""
