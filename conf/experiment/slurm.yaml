# @package _global_
# Each job of a sweep as a Slurm job that is requeued when it is preempted or out of time. Needs the `slurm` extra, and -m.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    timeout_min: 1440
    tasks_per_node: 1  # one for each GPU
    gpus_per_node: ${hydra.launcher.tasks_per_node}
    cpus_per_task: 8
    mem_gb: ${host_memory_gb:}  # for each node: the model's preset.host_gb for each task
    signal_delay_s: 300  # time to end a pass and save
    max_num_timeout: 20
