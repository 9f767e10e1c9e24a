"""Runs the manual against an installation from a wheel or a git URL, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from gradsmith.native import toolchain
from tests.support.backends import needs_compiler

ROOT = Path(__file__).parents[2]
DISTRIBUTED_PATHS = (
    "pyproject.toml",
    "README.md",
    "LICENSE",
    "codegen",
    "generated",
    "gradsmith",
    "opspecs",
    "templates",
)


def run_command(command, directory, **options):
    result = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    for name in DISTRIBUTED_PATHS:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name,
                directory / name,
                ignore=shutil.ignore_patterns("__pycache__"),
            )
        else:
            shutil.copy(ROOT / name, directory)
    return directory


def install_in_venv(requirement, directory):
    """Install `requirement` in a new venv, and return the variables that activate it.

    The venv finds its dependencies in the site-packages of the running interpreter.
    """
    run_command([sys.executable, "-m", "venv", "--without-pip", "env"], directory)
    python = directory / "env/bin/python"
    dependency_paths = (path for path in sys.path if path.endswith("site-packages"))
    site_packages = Path(
        sysconfig.get_path("purelib", vars={"base": directory / "env"})
    )
    (site_packages / "dependencies.pth").write_text("\n".join(dependency_paths))
    flags = [
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--no-compile",
        "--ignore-installed",
    ]
    run_command([python, "-m", "pip", "install", *flags, requirement], directory)
    assert [
        path.name
        for path in site_packages.iterdir()
        if path.is_dir() and "-" not in path.name
    ] == ["gradsmith"]
    environment = {
        **os.environ,
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
    }
    environment.pop("PYTHONPATH", None)
    return environment


def run_code_blocks(page, directory, environment):
    """Run the code blocks of `page`, and return their stdout.

    A YAML block is appended to the file that its first line names. The blocks that set
    up a clone of this repository are skipped.
    """
    output = ""
    for language, text in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S
    ):
        assert language in (
            "yaml",
            "sh",
            "python",
        ), f"{page.name}: unsupported code block: {text}"
        if text.startswith("make demo"):
            continue
        if language == "yaml":
            with open(directory / re.match(r"# ([\w./]+yaml)", text)[1], "a") as file:
                file.write(text)
        else:
            command = (
                ["bash", "-ec", text] if language == "sh" else ["python", "-c", text]
            )
            output += run_command(command, directory, env=environment)
            if change := re.search(r"^cd (\w+)$", text, re.M):
                directory /= change[1]
    return output


@pytest.fixture(scope="module")
def tutorial(source_directory, tmp_path_factory):
    """The project that docs/add-an-op.md makes, its environment, and the output."""
    directory = tmp_path_factory.mktemp("tutorial")
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", "."]
    run_command(
        [sys.executable, "-m", "pip", "wheel", *flags, source_directory], directory
    )
    environment = install_in_venv(next(directory.glob("*.whl")), directory)
    environment |= {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1"}
    output = run_code_blocks(ROOT / "docs/add-an-op.md", directory, environment)
    return directory / "my_ops", environment, output


def run_pip(tutorial, *arguments):
    project, environment, _ = tutorial
    run_command(["python", "-m", "pip", *arguments], project, env=environment)


@needs_compiler
@pytest.mark.slow
def test_tutorial_runs_after_wheel_install(tutorial):
    *_, output = tutorial
    assert "\ncpp\n" in output and "backward: fused into one kernel" in output
    assert "3 passed" in output


@needs_compiler
@pytest.mark.slow
def test_wheel_has_portable_libraries_and_requires_their_torch(tutorial):
    (path,) = tutorial[0].glob("dist/*.whl")
    platform_tag = re.sub("[-.]", "_", sysconfig.get_platform())
    assert path.name == f"my_ops-0.1.0-py3-none-{platform_tag}.whl"
    assert path.stat().st_size < 1.5e6
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        libraries = {name: wheel.read(name) for name in names if name.endswith(".so")}
        metadata = wheel.read("my_ops-0.1.0.dist-info/METADATA").decode()
    assert "my_ops/py.typed" in names
    assert sorted(name.rpartition("-")[2] for name in libraries) == sorted(
        f"{name.lower()}.so" for name in toolchain.get_portable_instruction_sets()
    )
    assert not any(b".symtab" in library for library in libraries.values())
    assert f"Requires-Dist: torch=={toolchain.get_torch_version()}\n" in metadata
    assert re.search(r"Requires-Dist: gradsmith ?@ file://.*\.whl", metadata)


USE_SCRIPT = """
import sys, torch
modules = set(sys.modules)
import my_ops
x, alpha = (torch.rand(shape).add(1).requires_grad_() for shape in [(3, 70), 70])
outputs = my_ops.snake(x, alpha), x + (alpha * x).sin() ** 2 / alpha
gradients = [torch.autograd.grad(output.square().sum(), (x, alpha)) for output in outputs]
generator = {"jinja2", "yaml", "black", "clang_format", "ninja", "gradsmith.codegen"}
assert not generator & (set(sys.modules) - modules)
torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-4)
print(my_ops.backend, my_ops.__file__)
"""


@needs_compiler
@pytest.mark.slow
def test_wheel_from_sdist_runs_elsewhere_without_a_compiler(tutorial, tmp_path):
    project, environment, _ = tutorial
    command = ["python", "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path]
    run_command(command, project, env=environment)
    (sdist,) = tmp_path.glob("*.tar.gz")
    assert sdist.stat().st_size < 1e5
    site = tmp_path / "site"
    run_pip(tutorial, "install", "--no-build-isolation", "--target", site, sdist)
    environment = {
        "PATH": str(project.parent / "env/bin"),
        "PYTHONPATH": str(site),
        "GRADSMITH_CACHE": str(tmp_path / "empty_cache"),
    }
    output = run_command(["python", "-c", USE_SCRIPT], tmp_path, env=environment)
    assert output == f"cpp {site / 'my_ops/__init__.py'}\n"


@needs_compiler
@pytest.mark.slow
def test_editable_install_builds_in_place(tutorial, tmp_path):
    project, environment, _ = tutorial
    shutil.rmtree(project / "src/my_ops/_build")
    run_pip(tutorial, "install", "--no-build-isolation", "--editable", ".")
    output = run_command(["python", "-c", USE_SCRIPT], tmp_path, env=environment)
    assert output == f"cpp {project / 'src/my_ops/__init__.py'}\n"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_readme_runs_after_git_install(source_directory, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (
        ["init"],
        ["add", *DISTRIBUTED_PATHS],
        [*identity, "commit", "-m", "Test"],
    ):
        run_command(["git", *command], source_directory)
    environment = install_in_venv(f"git+{source_directory.as_uri()}", tmp_path)
    assert "def forward(" in run_code_blocks(ROOT / "README.md", tmp_path, environment)
    run_command(["gradsmith", "init", "new_ops"], tmp_path, env=environment)
    commit = run_command(["git", "rev-parse", "HEAD"], source_directory).strip()
    requirement = f"gradsmith @ git+{source_directory.as_uri()}@{commit}"
    assert requirement in (tmp_path / "new_ops/pyproject.toml").read_text()
