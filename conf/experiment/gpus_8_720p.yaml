# @package _global_
# The 14B model at 720p on eight GPUs of 40 GB or more, which share the weights and the tokens of each clip.
defaults:
  - override /model: vace_14b

size:
  height: 720
  width: 1280

trainer:
  sharding: fsdp
  sequence_parallel: 8
