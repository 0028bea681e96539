# @package _global_
# The 14B model on one 24 GB GPU. The host needs about 64 GB. The 1.3B model fits such a GPU as it is.
defaults:
  - override /model: vace_14b

memory:
  stream_blocks: true
  offload_activations: true
