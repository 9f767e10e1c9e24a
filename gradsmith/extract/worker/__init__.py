"""Extracts and checks one sample. Its `__main__` is the worker process."""
