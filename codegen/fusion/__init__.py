"""Partitions a formula into fusible regions, and lowers each to the kernel IR."""
