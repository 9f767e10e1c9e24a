import sys

import pytest

from benchmarks.support.packages import write_package
from gradsmith.cli import main
from gradsmith.verify import Status, Verification
from tests.verify import kernels  # noqa: F401
from tests.verify.specs import CORRECT_OPS, INCORRECT_OPS, SPECS, UNARY, format_spec


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return write_package(tmp_path_factory.mktemp("verify"), "verify_ops", SPECS)


@pytest.fixture
def run_verify(capsys, monkeypatch):
    """Runs `gradsmith verify`, and returns its exit status and its output."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "path", list(sys.path))
        status = main(["verify", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run_command


def verify_op(package, name, **options):
    (result,) = Verification(package, [name], **options).verify_ops()
    return result


@pytest.mark.parametrize("name", CORRECT_OPS)
def test_correct_op_passes(package, name):
    result = verify_op(package, name)
    assert result.status == Status.PASSED, result.format_summary()


@pytest.mark.parametrize("name", INCORRECT_OPS)
def test_incorrect_op_fails_expected_check(package, name):
    result = verify_op(package, name)
    assert result.status == Status.FAILED, result.format_summary()
    assert result.detail.startswith(INCORRECT_OPS[name][0]), result.detail


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("doubled", "surrogate"),
        ("overflows", "overflows or divides"),
        ("nan_at_zero", "overflows or divides"),
        ("kinked_at_zero", "written gradient"),
    ],
)
def test_advice_matches_cause(package, name, advice):
    detail = verify_op(package, name).detail
    assert advice in detail and ("surrogate" in detail) == (advice == "surrogate")


def test_run_covers_all_input_kinds_and_checks(package):
    result = verify_op(package, "kinks")
    assert result.input_kinds >= {"broadcast", "empty", "0-d", "wide", "large", "ties"}
    assert set(result.check_counts) >= {
        *("first order", "second order", "forward against reverse mode"),
        *("stopped inputs", "strided", "bfloat16 against float64"),
    }
    assert "absent" in verify_op(package, "product").input_kinds


@pytest.mark.parametrize("name", ["saturates", "singular_at_zero"])
def test_nan_that_pytorch_gives_too_is_reported(package, name):
    assert (
        "as in PyTorch, the gradient is not finite"
        in verify_op(package, name).format_summary()
    )


def test_detach_leaves_finite_differences_on(package):
    result = verify_op(package, "detaches_one_factor")
    assert not result.notes
    assert (
        min(result.check_counts["first order"], result.check_counts["second order"]) > 5
    )


@pytest.mark.skipif(sys.platform != "linux", reason="ops are isolated only on Linux")
def test_crash_fails_only_its_own_op(run_verify, tmp_path):
    keys = ["kernel: {func: crashing_kernels.abort}"]
    specs = format_spec("crashes", UNARY, "out = x * 2", None, keys)
    specs += format_spec("follows", UNARY, "out = x * 2")
    package = write_package(tmp_path, "crashing_ops", specs)
    (tmp_path / "crashing_kernels.py").write_text(
        "import os, torch\n"
        "library = torch.library.Library('crashing_kernels', 'DEF')\n"
        "library.define('abort(Tensor x) -> Tensor')\n"
        "library.impl('abort', lambda x: os._exit(3), 'CPU')\n"
    )
    status, output = run_verify(package, "--import", "crashing_kernels", "--samples", 1)
    assert status == 1 and "crashes: FAILED\n  the process that ran" in output
    assert "follows: passed" in output


def test_failure_prints_op_input_and_both_values(package, run_verify):
    status, output = run_verify(package, "--op", "doubled")
    lines = [line.strip() for line in output.splitlines()]
    assert (status, lines[0]) == (1, "doubled: FAILED")
    assert lines[1] == "first order: the derivative by x[0, 0] is wrong"
    analytical, numerical = (float(line.split(": ")[1]) for line in lines[2:4])
    assert analytical == pytest.approx(2 * numerical)
    assert "x = float64[3, 4] [" in output
    assert run_verify(package, "--op", "doubled") == (status, output)
    assert run_verify(package, "--op", "doubled", "--seed", 1)[1] != output


def test_run_without_build_reports_that_cpp_was_skipped(package, run_verify):
    status, output = run_verify(
        package, "--op", "st*ps", "--op", "poles", "--samples", 1
    )
    assert status == 0
    assert "C++ was not tested" in output and output.endswith("ops: 2, passed: 2\n")


def test_op_without_valid_input_fails_run(package, run_verify):
    status, output = run_verify(package, "--op", "unreachable")
    assert status == 1
    assert "NOT TESTED" in output and "verify: {x: {shape:" in output


def test_invalid_arguments_are_reported(package, run_verify, tmp_path):
    for arguments, message in [
        ([package, "--op", "nothing"], "has no op `nothing`"),
        ([package, "--import", "no_such_module"], "--import no_such_module"),
        ([package, "--samples", 0], "at least 1"),
        ([package, "--device", "gpu"], "device 'gpu'"),
        ([package, "--device", "cuda:99"], "'cuda:99' is not available"),
        ([tmp_path], "did not write this directory"),
    ]:
        status, output = run_verify(*arguments)
        assert status == 1 and message in output


def test_import_option_registers_kernel_before_checks(run_verify, tmp_path):
    keys = ["kernel: {func: late_kernels.twice}"]
    specs = format_spec("twice", UNARY, None, "x_grad = 2 * out_grad", keys)
    package = write_package(tmp_path, "late_ops", specs)
    (tmp_path / "late_kernels.py").write_text(
        "import torch\n"
        "library = torch.library.Library('late_kernels', 'DEF')\n"
        "library.define('twice(Tensor x) -> Tensor')\n"
        "library.impl('twice', lambda x: 2 * x, 'CPU')\n"
    )
    status, output = run_verify(package)
    assert status == 1 and "--import" in output
    assert run_verify(package, "--import", "late_kernels")[0] == 0
