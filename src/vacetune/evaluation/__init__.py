"""Measuring what a model has learned: held-out loss, samples, scores and the report."""
