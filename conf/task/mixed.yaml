# All of VACE's tasks, so that a finetune doesn't forget them.
defaults:
  - control
  - _self_

weights: {control: 0.3, continuation: 0.4, first_last: 0.075, inpainting: 0.075, outpainting: 0.075, reference: 0.075}
