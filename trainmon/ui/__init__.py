"""`trainmon ui`: one server for all the runs in the run directory."""
