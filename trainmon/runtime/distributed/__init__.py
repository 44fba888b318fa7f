"""Several ranks: how they agree on actions, and write one checkpoint."""
