"""The generator's entry point. A run with no changes imports no part of the compiler."""

import keyword
import sys
from collections.abc import Iterable
from pathlib import Path

from gradsmith.codegen.driver.cache import Cache
from gradsmith.codegen.driver.output_directory import Changes, OutputDirectory
from gradsmith.codegen.spec.source_files import LIBRARY_SETS, read_sources
from gradsmith.errors import GradsmithError
from gradsmith.gc_control import throttle_gc

#: PyTorch's own operator namespaces, and the modules that generated code imports.
_RESERVED_NAMESPACES = ("aten", "prim", "prims", "quantized", "c10d", "torch", "math")


def generate_package(
    specs: Iterable[str | Path],
    output: str | Path,
    namespace: str | None = None,
    check: bool = False,
    skip_invalid: bool = False,
    force: bool = False,
) -> Changes:
    """Write the package for `specs` to the directory `output`, and return the changes.

    With `check`, compute the changes without applying them. With `skip_invalid`, omit
    the entries that have errors and their dependents. With `force`, overwrite or delete
    generated files that were edited. Raise `GradsmithError` if the specs are invalid
    or `output` cannot be updated safely.
    """
    directory = OutputDirectory(Path(output), force)
    namespace = namespace or _infer_namespace(directory.path)
    if not _is_valid_namespace(namespace):
        raise GradsmithError(f"`{namespace}` is not a valid operator namespace")
    sources = read_sources(specs)
    cache = Cache(directory.path, namespace, sources, skip_invalid)
    # A user's manifest has no fingerprint, which would change with every upgrade.
    is_built_in = namespace in LIBRARY_SETS
    if is_built_in and directory.matches_fingerprint(cache.input_digest):
        return Changes()
    if summary := cache.find_unchanged_run():
        return Changes(summary=summary)

    with throttle_gc():
        from gradsmith.codegen.driver.assemble import assemble_package
        from gradsmith.codegen.driver.compile_ops import compile_specs

        fragments, summary = compile_specs(sources, namespace, cache, skip_invalid)
        files = assemble_package(fragments, namespace, directory.read_formatted_code())
    with cache.acquire_lock():
        # A run that matches the fingerprint has no summary, so it must be empty.
        has_fingerprint = is_built_in and not any(summary)
        input_digest = cache.input_digest if has_fingerprint else None
        changes = directory.compute_changes(files, input_digest)
        changes.summary = summary
        if check:
            changes.ignore_optional_manifest_keys()
        else:
            directory.apply_changes(changes)
        cache.save_run(changes)
    return changes


def _is_valid_namespace(name: str) -> bool:
    return (
        name.isascii()
        and name.isidentifier()
        and not keyword.iskeyword(name)
        and not name.startswith("_")
        and name not in _RESERVED_NAMESPACES
    )


def _infer_namespace(output_directory: Path) -> str:
    name = output_directory.resolve().name
    is_reserved = name in LIBRARY_SETS or name in sys.stdlib_module_names
    if is_reserved or not _is_valid_namespace(name):
        raise GradsmithError(
            f"{output_directory}: the name of the output directory is the package's "
            f"name, and `{name}` is invalid or reserved. Use a name such as `my_ops`."
        )
    return name
