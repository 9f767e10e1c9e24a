"""The compiler command and flags for generated C++."""

import os
import platform
import shlex
import shutil
import sys
from pathlib import Path

import torch

from gradsmith.errors import BuildError

INCLUDE_DIRECTORY = Path(__file__).parents[1] / "include"
INCLUDE_FLAG = f"-I{INCLUDE_DIRECTORY}"
_TORCH_DIRECTORY = Path(torch.__file__).parent
_TORCH_LIBRARIES = (f"-L{_TORCH_DIRECTORY / 'lib'}", "-ltorch_cpu", "-lc10")

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
#: Widest first. The text before the underscore is PyTorch's CPU capability.
_INSTRUCTION_SETS = {
    "AVX512_BF16": [*_AVX512, "-mavx512bf16"],
    "AVX512": _AVX512,
    "AVX2": _AVX2,
    "DEFAULT": [],
}


def get_instruction_sets() -> list[str]:
    """Return the sets that the CPU and `ATEN_CPU_CAPABILITY` allow, widest first."""
    names, capability = list(_INSTRUCTION_SETS), torch.backends.cpu.get_cpu_capability()
    is_overridden = "ATEN_CPU_CAPABILITY" in os.environ
    if (
        capability == "AVX512"
        and not is_overridden
        and torch.cpu.get_capabilities().get("avx512_bf16")
    ):
        return names
    return names[names.index(capability) :] if capability in names else names[-1:]


def get_portable_instruction_sets() -> list[str]:
    """Return the sets for which a wheel contains a library."""
    return ["AVX512", "AVX2"] if platform.machine() == "x86_64" else ["DEFAULT"]


def get_torch_version() -> str:
    """Return the version that determines torch's C++ ABI.

    The CPU and CUDA builds of a release share it, so their local labels are omitted.
    """
    public_version = torch.__version__.partition("+")[0]
    is_release = public_version.replace(".", "").isdigit()
    return public_version if is_release else str(torch.__version__)


def describe_toolchain() -> str:
    """Return text that changes when the compiler or torch's headers are replaced."""
    command = get_compiler_command()
    statuses = [os.stat(path) for path in map(shutil.which, command) if path]
    fingerprints = [(status.st_size, status.st_mtime_ns) for status in statuses]
    return repr((command, fingerprints, str(torch.__version__)))


def get_compiler_command() -> list[str]:
    """Return `CXX` or `c++` as arguments. Raise `BuildError` if it is not installed."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"there is no C++ compiler `{command[0]}`. Install one with C++20 support "
            "(on Debian: apt install g++), or set CXX to its path. The Python backend "
            "works without one."
        )
    return command


def get_compile_flags() -> list[str]:
    """Return the flags for any program that includes generated makers."""
    return [
        "-std=c++20",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        "-DAT_PER_OPERATOR_HEADERS",
        INCLUDE_FLAG,
        *("-isystem", str(_TORCH_DIRECTORY / "include")),
        *("-isystem", str(_TORCH_DIRECTORY / "include/torch/csrc/api/include")),
    ]


def get_library_flags(instruction_set: str) -> list[str]:
    """Return the flags for compiling a package's shared library."""
    capability = instruction_set.partition("_")[0]
    return [
        *get_compile_flags(),
        *("-fPIC", "-fvisibility=hidden"),
        # Apple's clang accepts -fopenmp only as a preprocessor flag. torch ships omp.h.
        *(["-Xpreprocessor"] if sys.platform == "darwin" else []),
        *("-fopenmp", "-fno-math-errno", "-DNDEBUG"),
        # GCC's garbage collection frees little of torch's headers, and costs 10%.
        *(["--param=ggc-min-heapsize=1300000"] if sys.platform == "linux" else []),
        # A value that two loops of a kernel compute must round identically in both.
        "-ffp-contract=off",
        *_INSTRUCTION_SETS[instruction_set],
        *(f"-DCPU_CAPABILITY={capability}", f"-DCPU_CAPABILITY_{capability}"),
    ]


def get_user_flags() -> list[str]:
    return shlex.split(os.environ.get("CXXFLAGS", ""))


def get_link_flags() -> list[str]:
    """Return the flags that link a program against torch."""
    return [*_TORCH_LIBRARIES, f"-Wl,-rpath,{_TORCH_DIRECTORY / 'lib'}"]


def get_shared_link_flags() -> list[str]:
    """Return the flags for linking a package's library.

    It has no run-time search path, because torch is always loaded before it.
    """
    # OpenMP's symbols come from the runtime that torch has loaded.
    is_macos = sys.platform == "darwin"
    openmp_flag = "-Wl,-undefined,dynamic_lookup" if is_macos else "-fopenmp"
    return ["-shared", *_TORCH_LIBRARIES, openmp_flag, *get_user_flags()]
