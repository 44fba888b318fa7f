"""The outside world: signals, Slurm, ranks, devices, checkpoints, files and the terminal."""
