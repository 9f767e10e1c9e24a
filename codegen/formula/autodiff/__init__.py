"""Reverse-mode and forward-mode differentiation of the IR."""
