from pathlib import Path

import pytest

from benchmarks.support.packages import make_package
from tests.support.backends import BACKENDS

SPECS = (Path(__file__).parent / "eager/ops.yaml").read_text()


@pytest.fixture(scope="session", params=BACKENDS)
def ops(request, tmp_path_factory):
    """The package generated from eager/ops.yaml, on each backend."""
    directory = tmp_path_factory.mktemp("eager")
    return make_package(directory, f"{request.param}_ops", SPECS, request.param)
