# @package _global_
# The 14B model on one 80 GB GPU.
defaults:
  - override /model: vace_14b
