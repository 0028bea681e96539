"""Estimating depth for footage that has only colours, and keeping it in the cache."""
