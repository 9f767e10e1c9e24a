"""Differentiates a traced program with the generated grad makers."""
