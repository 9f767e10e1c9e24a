"""Tracks the Python state that a model reads and writes."""
