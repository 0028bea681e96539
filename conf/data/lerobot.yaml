# @package _global_
defaults:
  - override /control: auto

data:
  _target_: vacetune.data.sources.lerobot.LeRobot
  cameras: null  # a list of feature names; null is all
  depth_features: null  # one for each camera, in order; null matches them by name, and [] uses none
  mask_features: null  # one for each camera, in order: its feature of object ids
  caption: null  # for an episode whose task has no words
  force_caption: false  # true gives data.caption to every episode, whatever its task
