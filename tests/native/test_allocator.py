"""All packages in a process share one pool of recycled output buffers."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.support.packages import write_package
from gradsmith.native.build import build_library
from tests.support.backends import needs_compiler

SPEC = """
- op: scale
  args: (Tensor x)
  composite: out = x * {factor} + 1
"""
#: Each output takes 4 MiB, so a pool of 6 MiB holds one.
SCRIPT = """
import json, torch, first_pool_ops, second_pool_ops

def is_mapped(address):
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps]
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)

x = torch.ones(2**20)
freed_address = first_pool_ops.scale(x).data_ptr()
second = second_pool_ops.scale(x)
first = first_pool_ops.scale(x)
addresses = first.data_ptr(), second.data_ptr()
values = [first.unique().tolist(), second.unique().tolist()]
del first, second
print(json.dumps({
    "is_mapped": [is_mapped(address) for address in addresses],
    "is_reused": addresses[1] == freed_address,
    "values": values,
}))
"""


@needs_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
@pytest.mark.slow
def test_two_packages_share_blocks_and_one_size_limit(tmp_path):
    for name, factor in ("first_pool_ops", 2), ("second_pool_ops", 3):
        build_library(write_package(tmp_path, name, SPEC.format(factor=factor)))
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=os.environ | {"GRADSMITH_SPARE_MIB": "6"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "is_reused": True,
        "is_mapped": [False, True],
        "values": [[3.0], [4.0]],
    }
