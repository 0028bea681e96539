"""Depth for footage that has only colours."""
