"""`map_in_parallel`, in subprocesses: it does not fork a process that has threads."""

import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")
SCRIPT = """
import os, signal
from gradsmith.codegen.driver.parallel import map_in_parallel
os.sched_getaffinity = lambda pid: range(3)
parent = os.getpid()
def process_batch(batch):
    assert os.getpid() != parent
    {statement}
print(map_in_parallel(process_batch, [lambda n=n: n for n in range(120)], 3))
"""


def run_script(statement):
    """This returns only once every worker has closed the inherited pipes."""
    command = [sys.executable, "-c", SCRIPT.format(statement=statement)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_items_need_not_be_picklable():
    result = run_script("return [item() for item in batch]")
    assert result.stdout == f"{[list(range(start, 120, 3)) for start in range(3)]}\n"


def test_exception_of_a_worker_propagates():
    assert run_script("raise KeyError(7)").stderr.endswith("KeyError: 7\n")


def test_workers_exit_when_the_parent_is_killed():
    result = run_script("os.kill(parent, signal.SIGKILL); signal.pause()")
    assert result.returncode == -signal.SIGKILL
