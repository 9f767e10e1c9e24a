"""Prints fused regions as Triton kernels, and their launches as Python."""
