# @package _global_
defaults:
  - override /control: auto

data:
  _target_: vacetune.data.sources.mix.Mix
  sources: {}  # read from the file that `root` names
