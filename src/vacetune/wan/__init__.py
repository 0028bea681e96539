"""The Wan-VACE model: its settings, denoiser, weights, adapters, encoders, loss and sampling."""
