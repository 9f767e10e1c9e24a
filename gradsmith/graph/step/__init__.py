"""Builds a whole training step: forward, backward, clipping and update."""
