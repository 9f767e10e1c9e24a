"""The ops of opspecs/fused/. `gradsmith build --built-in` gives them fused kernels."""

from gradsmith.generated import fused as _package
from gradsmith.generated.fused import *  # noqa: F403
from gradsmith.gpu.selection import check_backend as _check_backend

_check_backend(_package.__path__[0], _package.backend)
