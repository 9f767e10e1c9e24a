"""Times the generator's commands against torchgen's autograd generator.

It works on a temporary copy of the project, with a separate cache.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torchgen

from benchmarks.support.results import record_speedup
from gradsmith.codegen.spec.source_files import LIBRARY_SETS

ROOT = Path(__file__).parents[1]
PADDLE = Path(os.environ.get("PADDLE_YAML") or ROOT.parent / "shared/paddle_yaml")
TORCHGEN = Path(torchgen.__file__).parent / "packaged"
USER_OP = """\
- op: op_{factor}
  args: (Tensor x)
  composite: out = sin(x * {factor})
"""


class Workspace:
    """A copy of the project in its installed layout."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.package = directory, directory / "gradsmith"
        shutil.copytree(ROOT / "gradsmith", self.package)
        for name in ("codegen", "opspecs", "templates"):
            shutil.copytree(ROOT / name, self.package / name)
        self.run_module("compileall", "-q", self.package)

    def run_module(self, *arguments: object, expected_status: int = 0) -> None:
        result = subprocess.run(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=self.directory,
            env={**os.environ, "GRADSMITH_CACHE": str(self.directory / "cache")},
            capture_output=True,
            text=True,
        )
        assert result.returncode == expected_status, result.stderr

    def make_codegen(self) -> None:
        """Generate both built-in packages concurrently, as the Makefile does."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.generate_built_in_package, LIBRARY_SETS))

    def generate_built_in_package(self, namespace: str) -> None:
        name = LIBRARY_SETS[namespace]
        specs, options = self.package / "opspecs" / name, ("--namespace", namespace)
        self.run_module("gradsmith", "generate", specs, "-o", f"out/{name}", *options)

    def delete_output_and_cache(self) -> None:
        for name in ("cache", "out", "torchgen_out"):
            shutil.rmtree(self.directory / name, ignore_errors=True)

    def simulate_fresh_clone(self) -> None:
        """Restore the committed generated/, and empty the cache."""
        self.delete_output_and_cache()
        shutil.copytree(ROOT / "generated", self.directory / "out")

    def edit_rule(self, op: str) -> None:
        header = f"- backward_op: {op}_grad\n"
        paths = (self.package / "opspecs/aten").glob("*.yaml")
        (path,) = (path for path in paths if header in path.read_text())
        before, _, after = path.read_text().partition(header)
        path.write_text(before + header + after.replace("out_grad", "2 * out_grad", 1))

    def write_user_specs(self, op_count: int) -> Path:
        path = self.directory / f"ops_{op_count}.yaml"
        entries = (USER_OP.format(factor=index + 2) for index in range(op_count))
        path.write_text("".join(entries))
        return path

    def run_torchgen(self) -> None:
        native = TORCHGEN / "ATen/native"
        self.run_module(
            "torchgen.packaged.autograd.gen_autograd",
            *(native / "native_functions.yaml", native / "tags.yaml"),
            *("torchgen_out", TORCHGEN / "autograd"),
        )


def measure_time(
    title: str,
    function: Callable[[], None],
    repeat_count: int,
    prepare: Callable[[], None] = lambda: None,
    baseline_seconds: float | None = None,
) -> float:
    """Print the median wall and CPU time of `function`, and return the wall time."""
    wall_times, cpu_times = [], []
    for _ in range(repeat_count):
        prepare()
        start, start_cpu = time.perf_counter(), sum(os.times()[2:4])
        function()
        wall_times.append(time.perf_counter() - start)
        cpu_times.append(sum(os.times()[2:4]) - start_cpu)
    wall_seconds, cpu_seconds = median(wall_times), median(cpu_times)
    ratio = (
        f"{baseline_seconds / wall_seconds:6.1f}x torchgen" if baseline_seconds else ""
    )
    print(f"{title:44}{wall_seconds:7.2f} s{cpu_seconds:7.2f} s CPU{ratio}", flush=True)
    return wall_seconds


def measure_make_codegen(workspace: Workspace) -> None:
    reset = workspace.delete_output_and_cache
    baseline = measure_time(
        "torchgen's autograd generator", workspace.run_torchgen, 3, reset
    )

    def measure_case(title: str, count: int, prepare: Callable[[], None]) -> float:
        """Return the speedup over torchgen."""
        title = f"make codegen, {title}"
        seconds = measure_time(title, workspace.make_codegen, count, prepare, baseline)
        return baseline / seconds

    def clone_and_edit() -> None:
        workspace.simulate_fresh_clone()
        workspace.edit_rule("acos")

    measure_case("fresh clone, empty cache", 5, workspace.simulate_fresh_clone)
    speedup = measure_case("no output, empty cache", 3, reset)
    record_speedup("Generating with no output and no cache", "torchgen", speedup)
    measure_case("nothing changed", 5, lambda: None)
    # The recurrent cells and a fused op inline the rule of tanh; none inlines asin's.
    for op in ("asin", "tanh"):
        edit = functools.partial(workspace.edit_rule, op)
        speedup = measure_case(f"{op}'s rule edited", 3, edit)
    record_speedup("Generating after one edit", "torchgen", speedup)
    measure_case("fresh clone with edited rules", 3, clone_and_edit)


def measure_commands(workspace: Workspace) -> None:
    bind_command = functools.partial(
        functools.partial, workspace.run_module, "gradsmith"
    )
    measure_time("gradsmith --help", bind_command("--help"), 5)
    spec_file = ROOT / "opspecs/fused/normalization.yaml"
    measure_time("gradsmith check, one file", bind_command("check", spec_file), 5)
    if PADDLE.is_dir():
        names = ("ops.yaml", "backward.yaml", "inconsistent")
        paths = [PADDLE / name for name in names]
        command = bind_command("check", *paths, expected_status=1)
        measure_time("gradsmith check, Paddle's eager set", command, 3)
    for op_count in (500, 5000):
        spec_file = workspace.write_user_specs(op_count)
        measure_time(
            f"gradsmith generate, {op_count} new ops",
            bind_command("generate", spec_file, "-o", "out/many"),
            1,
            workspace.delete_output_and_cache,
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory))
        measure_make_codegen(workspace)
        measure_commands(workspace)


if __name__ == "__main__":
    main()
