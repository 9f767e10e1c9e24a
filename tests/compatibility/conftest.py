import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def copy_fixture(tmp_path_factory):
    """Return a function that copies a fixture, so that no test writes to the original."""

    def copy_directory(name):
        source = Path(__file__).with_name("fixtures") / name
        return shutil.copytree(source, tmp_path_factory.mktemp("released") / name)

    return copy_directory
