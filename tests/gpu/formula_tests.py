"""Drawn formulas as Triton kernels, against their text run by eager PyTorch."""

import contextlib
import copy
import functools
import itertools
import os
import random

import pytest
import torch

from gradsmith.gpu.executors import get_executor
from gradsmith.gpu.program import override_executor
from tests.gpu.support import DEVICE, compare_with_eager, is_fused, make_triton_package
from tests.native import formulas
from tests.native.test_drawn_formulas import EXAMPLE_FORMULAS, draw_cases

#: `make test-triton` raises this.
DRAWN_COUNT = int(os.environ.get("GRADSMITH_DRAWN_FORMULAS", "3"))
CASE_COUNT = int(os.environ.get("GRADSMITH_DRAWN_CASES", "4"))
FORMULAS = {
    **(EXAMPLE_FORMULAS if "GRADSMITH_DRAWN_FORMULAS" in os.environ else {}),
    "nested_slices": "out = softmax(cat([a[..., 1:], cat([b, -a], -1)[..., :-1]], -1), -1)",
    **{
        f"drawn{seed}": formulas.draw_formula(random.Random(seed))
        for seed in range(DRAWN_COUNT)
    },
}


def format_specs(names):
    return "".join(formulas.format_spec(name, FORMULAS[name]) for name in names)


@pytest.fixture(scope="module")
def drawn_ops(tmp_path_factory):
    directory = tmp_path_factory.mktemp("drawn")
    return make_triton_package(directory, "drawn_triton_ops", format_specs(FORMULAS))


def move_to_device(tensor):
    """Copy `tensor` to the device with its strides and its storage offset."""
    storage = tensor.untyped_storage().to(device=torch.device(DEVICE))
    result = torch.empty(0, dtype=tensor.dtype, device=DEVICE)
    result.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return result.requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def select_kernels(forces_wide_kernels):
    executor = copy.copy(get_executor(torch.empty(0, device=DEVICE).device))
    executor.forces_wide_kernels = forces_wide_kernels
    with override_executor(executor), torch.autograd.set_multithreading_enabled(False):
        yield


@functools.cache
def check_formula(ops, name):
    """Compare an op on drawn inputs. Return the passes that ran fused for some of them."""
    generator, fused_passes = random.Random(name), set()
    torch.manual_seed(0)
    cases = (
        inputs
        for inputs, _, is_degenerate in draw_cases(FORMULAS[name], generator)
        # An intermediate value may broadcast two rows to a matrix, which is slow here.
        if max(map(torch.numel, inputs)) < 500
        and (not is_degenerate or generator.random() < 0.1)
    )
    reference = functools.partial(formulas.run_eager, FORMULAS[name])
    # Every formula accepts these inputs, which broadcast in no dimension.
    cubes = torch.randn(3, 3, 3, 3, dtype=torch.float64).unbind()
    cases = itertools.chain([[cube.clone().requires_grad_() for cube in cubes]], cases)
    for index, inputs in enumerate(itertools.islice(cases, CASE_COUNT)):
        arguments = list(map(move_to_device, inputs))
        try:
            with select_kernels(index % 2 == 1), torch.device(DEVICE):
                counts = compare_with_eager(getattr(ops, name), reference, arguments)
        except Exception as error:
            shapes = [(tuple(x.shape), x.requires_grad) for x in inputs]
            error.add_note(f"{FORMULAS[name]}\ncase {index}: {shapes}")
            raise
        for pass_name, pass_counts in zip(("forward", "backward"), counts, strict=True):
            if pass_counts and is_fused(pass_counts):
                fused_passes.add(pass_name)
    return fused_passes


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", FORMULAS)
def test_formula_matches_eager_pytorch(drawn_ops, name):
    check_formula(drawn_ops, name)


@pytest.mark.parametrize("pass_name", ["forward", "backward"])
def test_most_formulas_run_fused(drawn_ops, pass_name):
    fused_count = sum(pass_name in check_formula(drawn_ops, name) for name in FORMULAS)
    print(f"{fused_count} of {len(FORMULAS)} formulas ran a fused {pass_name}")
    assert fused_count >= 0.75 * len(FORMULAS)
