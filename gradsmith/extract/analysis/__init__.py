"""Static analyses and transformations of programs. Does not import torch."""
