"""Tells a run's owner what needs a person, through Apprise."""
