"""Registers an external kernel, which ops in specs.py wrap."""

import torch

_library = torch.library.Library("verify_kernels", "DEF")
_library.define("cube(Tensor x) -> Tensor")
_library.impl("cube", lambda x: x**3, "CompositeExplicitAutograd")
