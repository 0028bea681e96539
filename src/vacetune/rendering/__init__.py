"""Generates videos of any length, one window after another."""
