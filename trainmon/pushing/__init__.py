"""Sends a run's metrics by Prometheus remote write."""
