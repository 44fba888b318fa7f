"""The run directory, through which the command and Prometheus find a run."""
