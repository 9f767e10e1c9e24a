"""Reads the `.pt2` archives that `TrainingGraphs.save` writes."""
