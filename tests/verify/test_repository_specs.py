"""Every spec in the repository passes. `make verify` tries more inputs."""

from pathlib import Path

import pytest

from benchmarks.support.packages import write_package
from gradsmith import generated
from gradsmith.verify import Status, Verification

ROOT = Path(__file__).parents[2]
BUILT_IN_DIRECTORY = Path(generated.__path__[0])
#: The immutable files of a release. Their rules are correct only for the tested shapes.
RELEASE_FIXTURES = ROOT / "tests" / "compatibility" / "fixtures"
OTHER_SPEC_PATHS = [
    path
    for directory in ("tests", "examples", "benchmarks")
    for path in sorted((ROOT / directory).rglob("*.yaml"))
    if not path.is_relative_to(RELEASE_FIXTURES)
]


def assert_package_passes(directory, **options):
    """Verify the package in `directory`, and return the status of each op."""
    results = list(Verification(directory, **options).verify_ops())
    failures = [
        f"{result.op}: {result.format_summary()}"
        for result in results
        if result.is_failure
    ]
    assert not failures, "\n".join(failures)
    return [result.status for result in results]


def test_fused_ops_pass():
    assert set(assert_package_passes(BUILT_IN_DIRECTORY / "fused")) == {Status.PASSED}


@pytest.mark.slow
def test_aten_rules_pass():
    statuses = assert_package_passes(BUILT_IN_DIRECTORY / "aten", samples=1)
    assert statuses.count(Status.PASSED) >= 410


@pytest.mark.parametrize(
    "path", OTHER_SPEC_PATHS, ids=lambda path: str(path.relative_to(ROOT))
)
def test_other_specs_pass(path, tmp_path):
    name = f"verified_{path.parent.name}_{path.stem}"
    assert assert_package_passes(write_package(tmp_path, name, path.read_text()))
