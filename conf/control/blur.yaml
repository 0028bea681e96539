_target_: vacetune.data.control.Blur
sigma: 0.03  # as a share of the shorter side
