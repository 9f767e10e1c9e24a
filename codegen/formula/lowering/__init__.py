"""Lowers a whole op: its forward formula, its gradient and its tangents."""
