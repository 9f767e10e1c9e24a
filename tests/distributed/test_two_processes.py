"""Runs every scenario in one pair of processes, which communicate over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.support.packages import write_package
from gradsmith.native.build import build_library
from tests.native.test_kernels import BUILT_IN_SPECS, EXTRA_SPECS
from tests.support.backends import needs_compiler

DIRECTORY = Path(__file__).parent


@needs_compiler
@pytest.mark.slow
def test_ops_on_two_processes_match_one_process(tmp_path):
    write_package(tmp_path, "sharded_custom_ops", (DIRECTORY / "ops.yaml").read_text())
    # The package of the kernel tests, so that its objects are compiled once.
    package = write_package(tmp_path, "kernel_ops", BUILT_IN_SPECS + EXTRA_SPECS)
    build_library(package, unity=True)
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # An empty cache has no build of the built-in ops.
        "GRADSMITH_CACHE": str(tmp_path / "cache"),
    }
    log_paths, workers = [tmp_path / f"rank{rank}.log" for rank in range(2)], []
    try:
        for rank, log_path in enumerate(log_paths):
            command = [sys.executable, "-m", "tests.distributed.worker", tmp_path]
            with log_path.open("w") as log:
                workers.append(
                    subprocess.Popen(
                        [*command, str(rank)],
                        cwd=DIRECTORY.parents[1],
                        env=environment,
                        stdout=log,
                        stderr=log,
                    )
                )
        statuses = [worker.wait(timeout=600) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    logs = [path.read_text() for path in log_paths]
    assert statuses == [0, 0], "\n".join(logs)
    assert all("all checks passed" in log for log in logs)
