"""A profile on demand. Until one is asked for, nothing of torch's profiler is loaded."""
