# How often each task is drawn, in proportion. A window that doesn't suit a task is never given it.
weights:
  control: 1.0
  continuation: 0.0  # the first frames are given, and the control goes on from them
  first_last: 0.0  # the first and the last frame are given, and nothing else
  inpainting: 0.0
  outpainting: 0.0
  reference: 0.0  # only the reference and the caption
given_frames: [1, 5]  # a continuation gets one of these counts, of those that are shorter than its window
degrade_probability: 0.0  # that its given frames are spoiled, as generated frames are
keep_probability: 0.0  # that a control or continuation window is also given its foreground's pixels
tint_probability: 0.0  # that its background and reference are recoloured together
