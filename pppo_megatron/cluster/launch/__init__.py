"""From a login node to a finished run, through NeMo-Run on Slurm or on this machine."""
