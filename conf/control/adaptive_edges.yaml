_target_: vacetune.data.control.AdaptiveEdges
strong_share: 0.1  # of a clip's pixels have a gradient above Canny's upper threshold
