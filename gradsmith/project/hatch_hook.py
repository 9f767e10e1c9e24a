"""The Hatchling build hook that generates and compiles a project's package.

Hatchling imports every installed plugin in each build, so torch and the generator are
imported only when the hook runs.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, override

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl

from gradsmith.errors import GradsmithError


class GradsmithBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    """Its options are `specs`, a list of paths, and `package`, the output directory."""

    PLUGIN_NAME = "gradsmith"

    @override
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            self._build_package(version == "editable", build_data)
        except GradsmithError as error:
            raise SystemExit(f"gradsmith: error: {error}") from None

    def _build_package(self, is_editable: bool, build_data: dict[str, Any]) -> None:
        import torch

        from gradsmith.codegen.driver.generate import generate_package
        from gradsmith.gpu import selection
        from gradsmith.native import build, library, toolchain

        specs, package = self._read_options()
        for diagnostic in generate_package(specs, package).summary.diagnostics:
            print(diagnostic, file=sys.stderr)
        build_data["dependencies"].append(f"torch=={toolchain.get_torch_version()}")
        if is_editable or torch.cuda.is_available():
            # On a GPU, this also checks the Triton kernels, for which it imports the package.
            command = [sys.executable, "-m", "gradsmith", "build", str(package)]
            if subprocess.run(command).returncode:
                raise GradsmithError(f"`gradsmith build {package}` failed")
        if is_editable:
            return
        # It is deleted with this object, after Hatchling has written the wheel.
        self._libraries = tempfile.TemporaryDirectory()
        build.build_portable_libraries(package, Path(self._libraries.name))
        if selection.read_checked_kernels(package) is not None:
            shutil.copy(selection.get_record_path(package), self._libraries.name)
        destination = f"{package.name}/{library.BUILD_DIRECTORY_NAME}"
        build_data["force_include"][self._libraries.name] = destination
        build_data["pure_python"] = False
        # The libraries do not link against Python, so any version can load them.
        platform_tag = re.sub(r"[-.]", "_", sysconfig.get_platform())
        build_data["tag"] = f"py3-none-{platform_tag}"

    def _read_options(self) -> tuple[list[Path], Path]:
        match self.config:
            case {"specs": [*specs], "package": str(package)} if all(
                isinstance(path, str) for path in specs
            ):
                root = Path(self.root)
                return [root / path for path in specs], root / package
        raise GradsmithError(
            "pyproject.toml: the gradsmith build hook needs `specs`, a list of paths, "
            f"and `package`, a path. It got {self.config}."
        )


@hookimpl
def hatch_register_build_hook() -> type[GradsmithBuildHook]:
    return GradsmithBuildHook
