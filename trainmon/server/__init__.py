"""The HTTP server that runs beside training."""
