"""Callbacks for training frameworks. They translate hooks and hold no policy."""
