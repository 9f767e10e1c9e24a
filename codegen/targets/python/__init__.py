"""The Python target: grad makers, composites and public functions."""
