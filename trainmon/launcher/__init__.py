"""`trainmon run`: watches a script that does not import trainmon."""
