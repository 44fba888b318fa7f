"""A profile on demand. Until one is asked for, only `profiler.py` is loaded."""
