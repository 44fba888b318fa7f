"""Saves the objects in `state=`, and resumes from them bit for bit."""
