# A Slurm cluster whose nodes have 8 H100s. Copy this file and fill in your site's values.
# What belongs to a run, its number of GPUs included, is in the recipe.

account: my-account # leave it out for your default
partition: batch # likewise
time_limit: 04:00:00 # of one job; a longer run goes on in the next
gpus_per_node: 8

# Each launch gets a folder here, with its scripts and log. Every node must see it.
job_dir: /lustre/my-account/pppo-jobs

# More sbatch options. Many sites give a job one CPU and little memory unless it asks.
sbatch:
  - cpus-per-gpu=12
  - mem-per-gpu=200G
  # - qos=normal
  # - constraint=h100

# Built from launch/Dockerfile, and run by Pyxis. Leave it out to run in the launcher's own environment.
image: /lustre/my-account/images/pppo.sqsh

# More srun options.
# srun: [no-container-mount-home]

# A run's own paths are mounted without being listed. PATH, or SOURCE:TARGET.
mounts:
  - /lustre

# To launch from your laptop: a login node as `ssh` knows it, and the Python there that has this package.
# ssh_host: me@login.example.org
# ssh_python: ~/pppo-megatron/.venv/bin/python
