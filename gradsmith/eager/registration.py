"""Registers the ops of a generated package when it is imported."""

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path

import torch

from gradsmith import internals
from gradsmith.eager import order_limit, sharding
from gradsmith.eager.batching import run_vmap_rule
from gradsmith.eager.operator import Operator, OperatorKernels
from gradsmith.eager.python_kernel import register_python_kernel
from gradsmith.errors import GradsmithError
from gradsmith.makers import register, runtime

_PACKAGE_FORMAT = 1
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
#: Loaded by name, as a plugin: generated code depends on this package, not the reverse.
_BUILT_IN_OPS_PLUGIN = "gradsmith.generated.fused"

_pending_operators: dict[str, Operator] = {}
_registered_operators: dict[str, Operator] = {}
_torch_libraries: dict[str, torch.library.Library] = {}
_triton_libraries: dict[str, torch.library.Library] = {}
_native_library_paths: dict[str, Path] = {}


def declare(operator: Operator) -> None:
    """Queue `operator` for registration by the `load_package` call of its namespace."""
    _pending_operators[operator.name] = operator


def get_operator(name: str) -> Operator:
    """Return the declaration of the registered op with the dispatcher name `name`."""
    return _registered_operators[name]


def load_package(namespace: str, init_file: str, format: int) -> str:
    """Register the ops declared in `namespace`, and return the backend that runs them.

    Args:
        namespace: The dispatcher namespace of the package's ops.
        init_file: The path of the package's `__init__.py`.
        format: The version of the package format that the generator wrote.

    Returns:
        The value of `GRADSMITH_BACKEND` if it is set. Otherwise "cpp" if the package has
        a matching native build, "triton" if it has only checked Triton kernels, and
        "python" if it has neither.

    Raises:
        GradsmithError: `format` is unsupported, a different native build of
            `namespace` is loaded, or `GRADSMITH_BACKEND` is not available.
    """
    package_directory = Path(init_file).parent
    if format > _PACKAGE_FORMAT:
        raise GradsmithError(
            f"{package_directory}: a newer gradsmith wrote this package (format {format}; "
            f"this version reads format {_PACKAGE_FORMAT}). Upgrade gradsmith."
        )
    operators = [
        _pending_operators.pop(name)
        for name in list(_pending_operators)
        if name.startswith(f"{namespace}::")
    ]
    if not operators and namespace == "gradsmith_aten":
        return "python"  # Its C++ makers are loaded on demand, by `makers="cpp"`.
    _check_called_operators(package_directory)
    _load_dependencies(namespace)
    _registered_operators.update((operator.name, operator) for operator in operators)

    from gradsmith.gpu import selection

    requested = selection.get_requested_backend()
    backend = _load_cpu_backend(namespace, operators, package_directory, requested)
    if requested in (None, "triton"):
        has_triton = _load_triton_backend(namespace, operators, package_directory)
        backend = "triton" if has_triton and backend == "python" else backend
    # Every package loads the built-in ops, so only `gradsmith.ops` checks their backend.
    if namespace != "gradsmith" and operators:
        selection.check_backend(package_directory, backend)
    return backend


def _load_cpu_backend(
    namespace: str,
    operators: Sequence[Operator],
    package_directory: Path,
    requested: str | None,
) -> str:
    """Register the kernels that serve every device, and return "cpp" or "python"."""
    from gradsmith.native.library import (
        find_library,
        load_library,
        warn_if_library_is_stale,
    )

    may_use_cpp = requested in (None, "cpp")
    library_path = find_library(package_directory) if may_use_cpp else None
    if namespace in _native_library_paths:
        if _native_library_paths[namespace] != library_path:
            raise GradsmithError(
                f"another native build of `{namespace}` is already loaded. Restart "
                f"Python to use {package_directory}."
            )
        return "cpp"
    _register_operators(namespace, operators, use_python_kernels=library_path is None)
    if library_path is None:
        if may_use_cpp:
            warn_if_library_is_stale(package_directory)
        return "python"
    load_library(library_path)
    _native_library_paths[namespace] = library_path
    return "cpp"


def _load_triton_backend(
    namespace: str, operators: Sequence[Operator], package_directory: Path
) -> bool:
    """Register the Triton kernels that may run. Return False if the package has none."""
    from gradsmith.gpu import selection

    if previous_library := _triton_libraries.pop(namespace, None):
        internals.library.destroy_library(previous_library)
    is_interpreted = selection.is_interpreter_requested()
    checked = selection.read_checked_kernels(package_directory)
    if not (
        (is_interpreted or checked is not None) and selection.is_triton_installed()
    ):
        return False
    from gradsmith.eager.native_launch import try_connect_node
    from gradsmith.eager.triton_kernels import find_triton_kernels
    from gradsmith.native.library import load_library

    native_path = _native_library_paths.get(namespace)
    device_keys = ["CPU", "CUDA"] if is_interpreted else ["CUDA"]
    library = _triton_libraries[namespace] = torch.library.Library(namespace, "IMPL")
    for operator in operators:
        names = None if is_interpreted else (checked or {}).get(operator.name, [])
        if names == [] or not (kernels := find_triton_kernels(operator, names)):
            continue
        if not (native_path and try_connect_node(load_library(native_path), kernels)):
            for device_key in device_keys:
                kernels.register(library, device_key)
    return True


def _check_called_operators(package_directory: Path) -> None:
    """Check the ATen schemas of the package's code and of the built-ins that it calls."""
    paths = [Path(runtime.__file__), *package_directory.glob("python/*.py")]
    source = "".join(path.read_text("utf-8") for path in paths)
    compatibility = internals.compatibility
    compatibility.check_schemas(compatibility.find_operator_names(source))


def _load_dependencies(namespace: str) -> None:
    """Register `limit_order`, and the built-in ops, which any formula may call."""
    if "gradsmith_eager" not in _torch_libraries:
        register(order_limit.RULE)
        _register_operators(
            "gradsmith_eager", [order_limit.OPERATOR], use_python_kernels=True
        )
        sharding.define_native_entry_point(_torch_libraries["gradsmith_eager"])
    if namespace != "gradsmith":
        importlib.import_module(_BUILT_IN_OPS_PLUGIN)


def _register_operators(
    namespace: str, operators: Sequence[Operator], use_python_kernels: bool
) -> None:
    """Define the schemas of `operators`, and register the kernels that C++ does not."""
    if namespace in _torch_libraries:  # The package was regenerated and imported again.
        internals.library.destroy_library(_torch_libraries.pop(namespace))
    library = _torch_libraries[namespace] = torch.library.Library(namespace, "FRAGMENT")
    for operator in operators:
        name = operator.name.split("::")[1]
        library.define(name + operator.schema, tags=torch.Tag.pt2_compliant_tag)
        if operator.python_kernel:
            register_python_kernel(library, operator)
        kernels = OperatorKernels(operator)
        internals.library.register_fake(library, operator.name, kernels.run_fake)
        if operator.batching == "composite":
            library.impl(name, kernels.run_batched, "FuncTorchBatched")
        else:
            vmap_rule = functools.partial(run_vmap_rule, kernels)
            torch.library.register_vmap(operator.name, vmap_rule, lib=library)
        if operator.autocast != "keep":
            for device_type, dispatch_key in _AUTOCAST_KEYS.items():
                autocast_kernel = functools.partial(kernels.run_autocast, device_type)
                library.impl(name, autocast_kernel, dispatch_key)
        if use_python_kernels:
            library.impl(name, kernels.run_on_device, "CompositeExplicitAutograd")
        if use_python_kernels or operator.node is None:
            library.impl(name, kernels.run_autograd, "Autograd", with_keyset=True)
