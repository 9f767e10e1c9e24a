"""Runs `gradsmith verify` under pytest."""

import functools
import importlib
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import pytest

from gradsmith.codegen.driver.output_directory import read_op_metadata
from gradsmith.verify import Status, Verification


def make_op_test(
    package: str | ModuleType | Path,
    samples: int | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Callable[[str], None]:
    """Return a test with one case for each op: `test_op = make_op_test("my_ops")`.

    `package` is a generated package, its name or its directory. The other arguments are
    the options of `gradsmith verify`.
    """
    if isinstance(package, str):
        package = importlib.import_module(package)
    directory = package if isinstance(package, Path) else Path(package.__path__[0])
    ops = {op["name"]: op for op in read_op_metadata(directory)["ops"]}

    @functools.cache
    def create_verification() -> Verification:
        verification = Verification(directory, (), samples, seed, device, isolate=True)
        for note in verification.notes:
            warnings.warn(note, stacklevel=1)
        return verification

    @pytest.mark.parametrize("op_name", list(ops))
    def test_op(op_name: str) -> None:
        result = create_verification().verify_op(ops[op_name])
        if result.is_failure:
            pytest.fail(f"{op_name}: {result.format_summary()}", pytrace=False)
        if result.status != Status.PASSED:
            pytest.skip(result.format_summary())

    return test_op
