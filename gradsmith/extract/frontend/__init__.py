"""Loads sources as PyTorch models, and converts their training graphs to programs."""
