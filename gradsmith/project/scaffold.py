"""Writes a new project."""

import json
import sys
from importlib import metadata, resources
from pathlib import Path

from gradsmith.codegen.driver.generate import generate_package
from gradsmith.codegen.driver.rendering import render_template
from gradsmith.errors import GradsmithError
from gradsmith.filesystem import write_atomically

_EXAMPLE_SPECS = "ops.yaml"
#: The template in templates/project/ of each file.
_TEMPLATES = {
    "pyproject.toml": "pyproject.toml",
    "Makefile": "Makefile",
    ".gitignore": "gitignore",
    "tests/test_ops.py": "test_ops.py",
    ".github/workflows/ci.yml": "ci.yml",
}


def find_source_url() -> str:
    """Return the URL from which pip installed gradsmith, pinned to its commit if it has one.

    Raise `GradsmithError` if pip recorded none. A bare name is no substitute: gradsmith
    is not on PyPI, so anyone could publish a package of that name.
    """
    records = (
        distribution.read_text("direct_url.json")
        for distribution in metadata.distributions(name="gradsmith")
    )
    if not (text := next(filter(None, records), None)):
        raise GradsmithError(
            "the installation of gradsmith does not record its source. Pass --source "
            "with the URL of its git repository or of a wheel."
        )
    direct_url = json.loads(text)
    url: str = direct_url["url"]
    if vcs := direct_url.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := direct_url.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return url


def create_project(directory: Path, source_url: str) -> Path:
    """Write a project that requires gradsmith at `source_url`, and return its package.

    The package is named after `directory`. Raise `GradsmithError`, and write nothing, if
    that name is invalid or a file exists.
    """
    name = directory.resolve().name.replace("-", "_")
    if name.endswith("_"):
        raise GradsmithError(f"{directory}: a project's name must not end in _ or -")
    if "://" not in source_url or len(source_url.split()) > 1:
        raise GradsmithError(
            f"the source of gradsmith must be a URL without spaces, got {source_url!r}"
        )
    variables = {
        "name": name,
        "gradsmith_requirement": f"gradsmith @ {source_url}",
        "torch_version": metadata.version("torch").partition("+")[0],
        "python_version": "{}.{}".format(*sys.version_info),
    }
    files = {
        directory / path: render_template(f"project/{template}", **variables)
        for path, template in _TEMPLATES.items()
    }
    specs = Path(str(resources.files("gradsmith.templates")), "project", _EXAMPLE_SPECS)
    files[directory / "opspecs" / specs.name] = specs.read_text("utf-8")
    package = directory / "src" / name
    for path in (*files, package):
        if path.exists() or path.is_symlink():
            raise GradsmithError(f"{path} exists. Nothing was written.")
    generate_package([specs], package)  # First, because it validates `name`.
    for path, text in files.items():
        write_atomically(path, text)
    return package
