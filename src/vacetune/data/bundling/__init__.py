"""Turns loose footage into bundles."""
