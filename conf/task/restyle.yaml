# @package _global_
# For `vacetune render` in new looks, with the robot kept.
defaults:
  - episodes@task
  - _self_

task:
  keep_probability: 0.1
  tint_probability: 0.7  # users' data shows one scene, and a finetune would otherwise forget all others

cache:
  variants: 8  # each has one tint, and a model would learn a few by heart

data:
  reference_frame: random  # a look is a reference, so clips that have none must train with one
