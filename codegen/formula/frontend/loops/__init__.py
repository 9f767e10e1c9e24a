"""Lowers `for` loops, and the statements that change a tensor or a list in place."""
