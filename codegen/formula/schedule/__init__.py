"""Turns a graph of expressions into guarded statements."""
