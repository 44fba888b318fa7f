"""The `trainmon` command."""
