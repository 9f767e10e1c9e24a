"""Each shared formula case that fuses, as Triton kernels, against its function."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from gradsmith.codegen.driver.output_directory import read_op_metadata
from tests.gpu.shared_cases import load_cases, write_case_package
from tests.gpu.support import DEVICE, compare_with_eager, import_with_triton

#: Their arguments fail a precondition that the C++ kernels have too.
DECLINED_PHASES = {
    "causal_conv1d": ("forward", "backward"),
    "dice_loss": ("backward",),
    "quaternion_rotation": ("backward",),
    "rotary_position_embedding": ("backward",),
    "sobel_magnitude": ("backward",),
}


@pytest.fixture(scope="module")
def case_package(tmp_path_factory):
    path = write_case_package(tmp_path_factory.mktemp("cases"))
    metadata = {op["name"]: op for op in read_op_metadata(path)["ops"]}
    return import_with_triton(path), metadata


def seed_calls(function):
    def call_with_seed(*arguments):
        torch.manual_seed(0)
        return function(*arguments)

    return call_with_seed


@pytest.mark.parametrize("name", load_cases())
def test_shared_case_matches_its_function(case_package, name):
    (ops, metadata), case = case_package, load_cases()[name]
    outcomes = metadata.get(name, {}).get("fusion", {})
    phases = [phase for phase in outcomes if "fused into" in outcomes[phase]]
    if not phases:
        pytest.skip("it does not fuse on any target")
    assert "without_triton" not in metadata[name]
    arguments = tree_map_only(
        torch.Tensor,
        lambda x: x.detach().to(DEVICE).requires_grad_(x.requires_grad),
        case.make_arguments(),
    )
    counts = compare_with_eager(
        seed_calls(getattr(ops, name)), seed_calls(case.function), arguments
    )
    for phase, phase_counts in zip(("forward", "backward"), counts, strict=True):
        if phase in DECLINED_PHASES.get(name, ()):
            assert phase_counts.errors == 0
        elif phase in phases and phase_counts:
            assert phase_counts.launches > 0, f"{phase}: {phase_counts}"
