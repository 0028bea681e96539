"""The sources, which list and read clips. Each input format has a module."""
