"""Tells when a run is slow, and why: the findings `slowed` and `input_bound`."""
