"""Decisions. Nothing here does I/O, starts a thread or reads a clock: time is an argument."""
