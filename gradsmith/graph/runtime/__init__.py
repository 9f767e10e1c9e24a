"""Runs built graphs in place of the model."""
