"""Holds the packages that `make codegen` writes: `aten` and `fused`."""
