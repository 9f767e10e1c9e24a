"""Converts a partition to FX GraphModules."""
