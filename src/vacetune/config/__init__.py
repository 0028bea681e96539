"""The typed config, and how it is loaded."""
