"""Notices that a run has diverged, and keeps a way back. Read `rule.py`, `watch.py`, `guard.py`."""
