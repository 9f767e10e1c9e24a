"""Graph transformations, and the partition into forward and backward."""
