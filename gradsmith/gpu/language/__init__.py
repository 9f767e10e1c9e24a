"""The Triton functions that generated kernels call, as `gl.NAME`."""

from gradsmith.gpu.language.elementary import *  # noqa: F403
from gradsmith.gpu.language.tiles import *  # noqa: F403
