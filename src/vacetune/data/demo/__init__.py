"""Generates the demo dataset of a robot arm."""
