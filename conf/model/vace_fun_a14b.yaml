defaults:
  - vace_14b
  - _self_

_target_: vacetune.wan.settings.TwoExperts
name: vace_fun_a14b
repo: alibaba-pai/Wan2.2-VACE-Fun-A14B
expert: high  # or low; train both with -m model.expert=high,low
boundary: 875  # the timestep at which they switch, in training and in sampling

preset:
  samples: 0  # sampling during training would load the other expert too
  solver: euler  # as its authors sample it
  shift: 12.0
  host_gb: 89  # to sample, the other expert is kept on the host
  streamed_gb: 37
