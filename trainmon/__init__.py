"""Save, evaluate and log a training loop by wall time, and watch it over HTTP."""
