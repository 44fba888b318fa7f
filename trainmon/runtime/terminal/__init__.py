"""What a person reads: log lines, the progress bar and the summary."""
