"""Generating footage of any length, one window after another."""
