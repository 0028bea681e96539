"""Decodes and writes videos and images."""
