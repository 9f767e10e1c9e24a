"""Builds the diagram of one op: its formulas, forward graph and backward graph."""

import difflib
import importlib
import importlib.machinery
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradsmith import generated, internals
from gradsmith.codegen.driver.output_directory import MANIFEST, read_op_metadata
from gradsmith.codegen.spec.catalog import Library
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from gradsmith.codegen.spec.source_files import LIBRARY_SETS
from gradsmith.errors import GradsmithError, UnsupportedError
from gradsmith.graph import TrainingGraphs
from gradsmith.verify.op_under_test import OpUnderTest
from gradsmith.view.diagram import Graph
from gradsmith.view.readers.dispatch import annotate_phases, read_phases
from gradsmith.view.readers.example_graphs import build_example_graphs

#: One op's entry in the ops.json of a generated package.
type OpMetadata = dict[str, Any]


def read_op(name: str) -> Graph:
    """Return the diagram of the op `name`. With no example call, it has only notes."""
    metadata = _resolve_op(name)
    op = OpUnderTest(metadata)
    notes = _build_formula_notes(metadata, str(op.overload.target))
    try:
        phases = annotate_phases(build_example_graphs(op))
        graph = read_phases(metadata["operator"], phases)
    except UnsupportedError as error:
        graph = Graph(metadata["operator"])
        notes["not drawn"] = str(error)
    for node in graph.nodes:
        node.source_location = None
    graph.notes = notes
    return graph


def build_op_graphs(name: str) -> TrainingGraphs:
    """Return the training graphs of an example call of the op `name`."""
    return build_example_graphs(OpUnderTest(_resolve_op(name)))


def _resolve_op(name: str) -> OpMetadata:
    """Return the metadata of the op `name`, and import the package that defines it.

    A name that matches no overload exactly selects the first overload of that op. Raises
    `GradsmithError` if neither a generated package nor ATen has the op.
    """
    key = name.removeprefix("torch.ops.").replace("::", ".").removesuffix(".default")
    key = key.replace("gradsmith.ops.", "gradsmith.")
    package_directories = {
        f"{generated.__name__}.{subpackage}": Path(generated.__path__[0], subpackage)
        for subpackage in LIBRARY_SETS.values()
    }
    prefix, _, remainder = key.partition(".")
    if remainder and (directory := _locate_generated_package(prefix)):
        package_directories, key = {prefix: directory}, remainder
    ops_by_name = _index_ops(package_directories)
    if key in ops_by_name:
        package, metadata = ops_by_name[key]
        importlib.import_module(package)
        return metadata
    operator = f"aten::{key.removeprefix('aten.')}"
    with suppress(AttributeError):
        if internals.dispatch.get_schema(internals.library.get_operator(operator)):
            return {"name": key, "operator": operator, "is_new": False}
    suggestions = difflib.get_close_matches(key, ops_by_name, n=2, cutoff=0.75)
    hint = (
        f"Did you mean {' or '.join(suggestions)}?"
        if suggestions
        else "`gradsmith ops` lists the ops."
    )
    raise GradsmithError(f"{name}: no such file, directory or op. {hint}")


def _index_ops(
    package_directories: dict[str, Path],
) -> dict[str, tuple[str, OpMetadata]]:
    """Map each accepted name of an op to its package name and its metadata.

    An earlier package takes precedence. Within a package, an exact overload name takes
    precedence over the name of an overload packet.
    """
    ops_by_name: dict[str, tuple[str, OpMetadata]] = {}
    for package, directory in package_directories.items():
        for metadata in read_op_metadata(directory)["ops"]:
            qualified_name = metadata["operator"].replace("::", ".")
            namespace, packet_name = qualified_name.split(".")[:2]
            for alias in (packet_name, f"{namespace}.{packet_name}"):
                ops_by_name.setdefault(alias, (package, metadata))
            unqualified_name = qualified_name.partition(".")[2]
            for alias in (qualified_name, unqualified_name, metadata["name"]):
                if ops_by_name.get(alias, (package,))[0] == package:
                    ops_by_name[alias] = package, metadata
    return ops_by_name


def _locate_generated_package(name: str) -> Path | None:
    """Return the directory of the generated package `name`, and make it importable.

    Returns None if there is no such package. Imports nothing, so that a mistyped path
    such as `model.pt2` does not execute model.py.
    """
    search_paths = [os.getcwd(), *sys.path]
    spec = importlib.machinery.PathFinder.find_spec(name, search_paths)
    if not (spec and spec.origin and Path(spec.origin).with_name(MANIFEST).is_file()):
        return None
    directory = Path(spec.origin).parent
    sys.path.insert(0, str(directory.parent))
    return directory


def _build_formula_notes(metadata: OpMetadata, kernel_name: str) -> dict[str, str]:
    """Return the forward and gradient formulas by title.

    If `metadata` has no forward formula, looks up `kernel_name` in the ATen specs.
    """
    forward, gradient = metadata.get("formula"), metadata.get("gradient_formula")
    if not forward:
        library = Library("gradsmith_aten", DiagnosticEngine())
        for entry in library.find_local_callables(kernel_name):
            forward = entry.composite and entry.composite.value
            rule = library.get_rule(entry)
            formula = rule and (rule.composite or rule.invoke)
            gradient = formula.value if formula else None
    location = f" ({metadata['source']})" if "source" in metadata else ""
    forward_title = f"{metadata['operator']}{location}"
    return {
        forward_title: (forward or "PyTorch's own kernel").strip(),
        "gradient": (gradient or metadata.get("gradient", "by expansion")).strip(),
    }
