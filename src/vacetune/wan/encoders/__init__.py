"""The text encoder and the VAE."""
