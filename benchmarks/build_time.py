"""`gradsmith build` against `torch.compile`, from process start and with empty caches.

With --wheel, it also builds the libraries of a wheel of ten ops, and prints its size.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.support.results import record_speedup
from gradsmith.codegen.spec.source_files import LIBRARY_DIRECTORY

OP_SPEC = """
- op: scaled_norm
  args: (Tensor x, Tensor weight)
  composite: out = x * rsqrt(mean(x * x, dim=[-1], keepdim=True) + {eps}) * weight
"""
COMPILE_SCRIPT = """
import torch

@torch.compile
def scaled_norm(x, weight):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight

inputs = torch.randn(64, 256, requires_grad=True), torch.randn(256, requires_grad=True)
scaled_norm(*inputs).sum().backward()
"""
OTHER_OPS = (
    *("swiglu", "geglu", "bias_gelu", "softcap", "rms_norm", "add_rms_norm"),
    *("layer_norm", "rotary_embedding", "scaled_masked_softmax"),
)
GENERATE = ("-m", "gradsmith", "generate", "opspecs", "-o", "timed_ops")
BUILD = ("-m", "gradsmith", "build", "timed_ops")


def measure_commands(label: str, directory: Path, *commands: tuple[str, ...]) -> float:
    """Run Python with each of `commands`, and return the elapsed seconds in total."""
    # torch.compile keeps its precompiled headers in the temporary directory.
    variables = ("GRADSMITH_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
    environment = os.environ | dict.fromkeys(variables, str(directory))
    start_cpu_seconds, start = _get_child_cpu_seconds(), time.perf_counter()
    for command in commands:
        subprocess.run(
            [sys.executable, *command],
            cwd=directory,
            env=environment,
            stdout=subprocess.DEVNULL,
            check=True,
        )
    elapsed_seconds = time.perf_counter() - start
    cpu_seconds = _get_child_cpu_seconds() - start_cpu_seconds
    print(f"{label:<52}{elapsed_seconds:6.1f} s{cpu_seconds:8.1f} s of CPU", flush=True)
    return elapsed_seconds


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def write_specs(directory: Path, eps: float, other_ops: tuple[str, ...] = ()) -> None:
    entries = yaml.safe_load(OP_SPEC.format(eps=eps))
    for path in sorted((LIBRARY_DIRECTORY / "fused").glob("*.yaml")):
        built_in_entries = yaml.safe_load(path.read_text())
        entries += [entry for entry in built_in_entries if entry.get("op") in other_ops]
    (directory / "opspecs").mkdir(parents=True, exist_ok=True)
    (directory / "opspecs/ops.yaml").write_text(yaml.safe_dump(entries))


def measure_wheel_bytes(package: Path) -> int:
    """Return the compressed size of `package` with the libraries that a wheel has."""
    from gradsmith.native.build import build_portable_libraries

    shutil.rmtree(package / "_build")
    build_portable_libraries(package, package / "_build")
    return Path(shutil.make_archive(str(package), "zip", package)).stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        compiled, built = Path(name, "compiled"), Path(name, "built")
        compiled.mkdir()
        baseline = measure_commands(
            "torch.compile, to the end of the first backward",
            compiled,
            ("-c", COMPILE_SCRIPT),
        )
        write_specs(built, 1e-6)
        measure_commands("generate one op", built, GENERATE)
        first_build = measure_commands("first build of that op", built, BUILD)
        write_specs(built, 1e-6, OTHER_OPS)
        measure_commands("generate and build nine more ops", built, GENERATE, BUILD)
        write_specs(built, 1e-5, OTHER_OPS)
        rebuild = measure_commands(
            "generate and build after editing one op of ten", built, GENERATE, BUILD
        )
        print(f"first build: {baseline / first_build:.2f}x torch.compile")
        print(f"rebuild: {baseline / rebuild:.2f}x torch.compile")
        peer = "`torch.compile`"
        record_speedup("The first build of an op", peer, baseline / first_build)
        record_speedup("Rebuilding one op of ten", peer, baseline / rebuild)
        if arguments.wheel:
            megabytes = measure_wheel_bytes(built / "timed_ops") / 1e6
            print(f"wheel of ten ops: {megabytes:.2f} MB")


if __name__ == "__main__":
    main()
