"""The C++ target: grad makers, composites and fused CPU kernels."""
