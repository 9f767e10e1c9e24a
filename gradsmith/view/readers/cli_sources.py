"""Reads the SOURCE argument of `gradsmith view` and `gradsmith export`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import is_pt2_package

from gradsmith.errors import GradsmithError
from gradsmith.graph import TrainingGraphs, build_backward
from gradsmith.graph.loading.archive_reader import is_saved_graphs
from gradsmith.graph.loading.loader import load
from gradsmith.view.diagram import Graph
from gradsmith.view.readers.dispatch import annotate_phases, read_diagram, read_phases
from gradsmith.view.readers.ops import build_op_graphs, read_op
from gradsmith.view.readers.samples import build_sample_graphs, read_sample_directory


def read_source(source: str, backward: bool, primitives: bool) -> Graph:
    """Return the diagram of a sample directory, a .pt2 file or the op named `source`.

    For a file or a directory, `backward` adds the backward graph and `primitives` lowers
    to the primitive set. Raises `GradsmithError` if `source` cannot be found or loaded.
    """
    path = Path(source)
    with _report_load_errors(source):
        if path.is_dir():
            return read_sample_directory(path, backward, primitives)
        if path.is_file():
            return _read_pt2_file(path, backward, primitives)
    return read_op(source)


def build_source_graphs(source: str, primitives: bool) -> TrainingGraphs:
    """Return the training graphs of a sample directory, a .pt2 file or an op."""
    path = Path(source)
    with _report_load_errors(source):
        if path.is_dir():
            return build_sample_graphs(path, primitives)
        if is_saved_graphs(path):
            return load(path, primitives=primitives)
        if path.is_file():
            return build_backward(_load_exported_program(path), primitives=primitives)
    return build_op_graphs(source)


@contextmanager
def _report_load_errors(source: str) -> Iterator[None]:
    try:
        yield
    except GradsmithError:
        raise
    except Exception as error:  # Loading runs user code, which may raise any exception.
        raise GradsmithError(f"{source}: {type(error).__name__}: {error}") from error


def _load_exported_program(path: Path) -> ExportedProgram:
    if not is_pt2_package(str(path)):
        raise GradsmithError(f"{path} is not a .pt2 file written by torch.export.save.")
    with path.open("rb") as file:
        return torch.export.load(file)


def _read_pt2_file(path: Path, backward: bool, primitives: bool) -> Graph:
    if is_saved_graphs(path):
        return read_phases(
            path.stem, annotate_phases(load(path, primitives=primitives))
        )
    program = _load_exported_program(path)
    if backward or primitives:
        phases = annotate_phases(
            build_backward(program, wrt=None if backward else (), primitives=primitives)
        )
        return read_phases(
            path.stem, phases if backward else {"forward": phases["forward"]}
        )
    return read_diagram(program)
