"""Traces one call of a model into a program, its guards and its effects."""
