"""Turns files into the pixels that the model sees. Nothing here imports torch at import time."""
