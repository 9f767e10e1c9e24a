"""Parses and type-checks formulas, and lowers them to the IR."""
