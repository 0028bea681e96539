"""What a run will need, measured on random weights of the real size."""
