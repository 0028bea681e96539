"""A run's folder and what is stored in it."""
