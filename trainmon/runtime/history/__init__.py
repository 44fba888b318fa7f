"""Every step and event of a run, kept in the run directory. docs/history.md has the format."""
