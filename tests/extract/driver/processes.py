"""Starts child processes, and a Dask cluster on the loopback interface."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest

TIMEOUT = 120


@contextmanager
def start_module(*arguments):
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_cluster(directory, worker_count):
    """Yield a client, the scheduler's process and each worker's process."""
    distributed = pytest.importorskip("distributed")
    scheduler_file = directory / "scheduler.json"
    options = ["--host", "127.0.0.1", "--scheduler-file", scheduler_file]
    options += ["--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    worker_command = ["worker", "--nthreads", 1, "--no-nanny"]
    worker_command += ["--local-directory", directory / "scratch"]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(start_module("dask", *command, *options))
            for command in [
                ["scheduler", "--port", 0],
                *[worker_command] * worker_count,
            ]
        ]
        for _ in range(10 * TIMEOUT):
            content = scheduler_file.read_text() if scheduler_file.exists() else ""
            if content.rstrip().endswith("}"):
                break
            time.sleep(0.1)
        address = json.loads(content)["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(worker_count, TIMEOUT)
            yield client, *processes
