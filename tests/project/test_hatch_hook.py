"""The build hook alone. tests/integration/test_installation.py runs it through pip."""

import pytest
import torch

from gradsmith.codegen.driver.generate import generate_package
from gradsmith.gpu import selection
from gradsmith.project.hatch_hook import GradsmithBuildHook
from tests.support.fake_compiler import install_fake_compiler
from tests.support.specs import SQUARE, write_file

OPTIONS = {"specs": ["ops.yaml"], "package": "src/hooked_ops"}


def create_hook(root, options):
    return GradsmithBuildHook(str(root), options, None, None, str(root), "wheel")


def test_wheel_gets_the_record_of_checked_kernels_until_they_change(
    tmp_path, monkeypatch
):
    install_fake_compiler(tmp_path, monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    package = tmp_path / OPTIONS["package"]
    generate_package([write_file(tmp_path, SQUARE)], package)
    selection.write_checked_kernels(package, {"hooked_ops::square": ["forward"]})
    for specs, has_record in (SQUARE, True), (SQUARE.replace("*", "* 2 *"), False):
        write_file(tmp_path, specs)
        hook = create_hook(tmp_path, OPTIONS)
        hook.initialize("standard", data := {"dependencies": [], "force_include": {}})
        ((directory, destination),) = data["force_include"].items()
        assert destination == "hooked_ops/_build"
        assert (tmp_path / directory / "triton.json").is_file() == has_record


@pytest.mark.parametrize(
    ("options", "message"),
    [(OPTIONS, r"ops.yaml:3:\d+"), ({"specs": "ops.yaml"}, "needs `specs`, a list")],
)
def test_invalid_input_ends_the_build_with_a_message(tmp_path, options, message):
    write_file(tmp_path, SQUARE.replace("x * x", "y"))
    with pytest.raises(SystemExit, match=message):
        create_hook(tmp_path, options).initialize("standard", {})
