"""Replaces each loop whose steps are elementwise or row-wise with one kernel launch."""
