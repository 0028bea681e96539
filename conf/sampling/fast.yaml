# Half of the passes, whatever the weights.
computed_share: 0.5
