"""Compiles Triton kernels for three GPUs. It needs none, and takes about a second each."""

import struct
from pathlib import Path

import pytest

from benchmarks.support.packages import write_package
from gradsmith.generated import fused
from gradsmith.gpu.executors import compile_call, pack_call_scalars
from gradsmith.verify.triton_resources import measure_resources, parse_target
from gradsmith.verify.triton_samples import load_triton_ops
from tests.gpu.formula_tests import FORMULAS, format_specs
from tests.gpu.shared_cases import load_cases, write_case_package

pytestmark = pytest.mark.parametrize("target", ["cuda:90", "cuda:80", "hip:gfx942"])


@pytest.mark.parametrize("width", [1024, 8192])
def test_built_in_ops_spill_no_registers(target, width):
    usages = list(measure_resources(Path(fused.__path__[0]), [target], width))
    print(f"{len(usages)} kernels")
    assert usages and not [usage for usage in usages if usage.spilled_bytes]


def test_driver_takes_the_packed_scalars(target):
    ops = {
        op.op.metadata["name"]: op for op in load_triton_ops(Path(fused.__path__[0]))
    }
    sample = ops["softcap"].find_samples()["softcap_backward_kernel"]
    (call,) = ops["softcap"].record_launches(sample)
    scalar_bits = pack_call_scalars(call, compile_call(call, parse_target(target)))
    if target.startswith("hip"):
        assert scalar_bits is None
        return
    cap = next(value for value in call.fixed_arguments if isinstance(value, float))
    assert int.from_bytes(struct.pack("f", cap), "little", signed=True) in scalar_bits
    assert scalar_bits[-2:] == [0, 0]


def test_drawn_formulas_compile(tmp_path, target):
    path = write_package(tmp_path, "compiled_formulas", format_specs(FORMULAS))
    assert len(list(measure_resources(path, [target], width=128))) >= len(FORMULAS)


@pytest.mark.skipif(not load_cases(), reason="the shared cases are absent")
def test_shared_cases_compile(tmp_path, target):
    assert list(measure_resources(write_case_package(tmp_path), [target], width=128))
