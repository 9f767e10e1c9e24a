"""Converts the YAML nodes of a spec file to entries of the model."""
