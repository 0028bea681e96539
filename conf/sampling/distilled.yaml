# For a step-distilled LoRA in sampling.loras. These give LightX2V's timesteps: 1000, 938, 833 and 625.
steps: 4
guidance: 1.0
solver: euler
shift: 5.0
computed_share: 1.0
