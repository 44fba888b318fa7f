"""Every step and event of a run, kept in the run directory. docs/scripting.md has the format."""
