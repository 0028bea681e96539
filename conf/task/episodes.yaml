# For `vacetune render`, each of whose windows continues from the one before.
defaults:
  - control
  - _self_

weights: {control: 0.4, continuation: 0.6}
