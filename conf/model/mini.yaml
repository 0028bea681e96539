# A rehearsal model: DiffSynth's real classes at a tiny size. It proves a pipeline, not a video model.
_target_: vacetune.wan.settings.ModelConfig
name: mini
path: null
repo: null
revision: null
width: 144
dtype: float32
max_frames: 5
default_batch_size: 8
wan_precision: false  # keep the residual stream, modulation, time embedding, head and VAE in fp32, as Wan's own code does

# Files or folders that replace one part of the model.
denoiser_path: null
vace_path: null  # a VACE module that is stored apart from its base model
text_encoder_path: null
vae_path: null
tokenizer_path: null

# The defaults that this model gives to other sections.
preset:
  height: 64
  width: 96
  buckets: {long_side: 96}
  lr: 2.0e-2
  full_lr: 1.0e-3
  steps: 400
  foreground_weight: 3.0
  micro_batch_size: 8
  workers: 0  # its steps are too short to hide reading behind
  variants: 2
  every: 100
  samples: 4
  sample_every: 400
  sampling_steps: 12
  guidance: 1.0
  solver: euler
  shift: 5.0
  host_gb: 3
  streamed_gb: 0
