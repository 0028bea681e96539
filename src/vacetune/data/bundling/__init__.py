"""Turning loose footage into bundles."""
