"""Parses spec files into an immutable, typed model, and validates it."""
