"""Writes a new project from a live source. Names from the source reach it only as quoted text."""
