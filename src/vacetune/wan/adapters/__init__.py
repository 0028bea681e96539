"""Adapter files: reading ours and other people's, and exporting for other runtimes."""
