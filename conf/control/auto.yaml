# Depth if all the data has some, and otherwise adaptive edges.
_target_: vacetune.data.control.DepthOrEdges
strong_share: 0.1  # as for adaptive_edges
