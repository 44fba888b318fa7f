"""Runs as another process sees and reaches them: what the command and `trainmon ui` share."""
