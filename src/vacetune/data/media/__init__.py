"""Decoding and writing videos and images."""
