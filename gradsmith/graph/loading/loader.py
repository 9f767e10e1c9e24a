"""`gradsmith.load`."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from gradsmith.errors import GradsmithError
from gradsmith.graph.api import build_from_arguments
from gradsmith.graph.capture.arguments import Arguments
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.loading.archive_reader import read_archive
from gradsmith.graph.loading.containers import decode_structure
from gradsmith.graph.loading.input_checks import decode_dynamic_dims, decode_layout
from gradsmith.graph.loading.loaded_model import LoadedModel, make_loaded_model
from gradsmith.graph.tracing.options import BuildOptions
from gradsmith.graph.training_graphs import TrainingGraphs

#: What malformed JSON, a wrong checksum or an inconsistent graph raises.
_DAMAGE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, FileNotFoundError, RecursionError),
    *(LookupError, TypeError, ValueError, AttributeError, StopIteration, RuntimeError),
)


def load(path: str | os.PathLike[str], *, primitives: bool = False) -> TrainingGraphs:
    """Return the graphs that `TrainingGraphs.save` wrote to `path`.

    It needs no source of the model, and runs no code from the file. With `primitives`,
    the graphs are lowered to the primitive set.

    Raises:
        GradsmithError: The file is damaged, is of a newer format, or calls an operator
            that is not registered.
    """
    model, arguments = load_model(Path(path))
    manifest = model.get_stored_graphs().manifest
    with _report_damage(Path(path)):
        options = BuildOptions(primitives)
        graphs = build_from_arguments(model, arguments, None, options)
        graphs.fallbacks += map(str, manifest["fallbacks"])
    return graphs


def load_model(path: Path) -> tuple[LoadedModel, Arguments]:
    """Return the stand-in for the model in `path`, and an example of its arguments."""
    with path.open("rb") as file, _report_damage(path):
        stored = read_archive(file)
        manifest = stored.manifest
        examples = (
            _make_example(entry, entry["index"] in manifest["wrt"])
            for entry in manifest["inputs"]
            if entry["kind"] == Kind.INPUT
        )
        model = make_loaded_model(stored)
        arguments = Arguments(
            model, (), decode_structure(manifest["arguments"], examples)
        )
        arguments.set_dynamic_dims(decode_dynamic_dims(manifest))
    return model, arguments


@contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except GradsmithError as error:
        raise GradsmithError(f"Cannot load {path}: {error}") from error
    except _DAMAGE_ERRORS as error:
        raise GradsmithError(
            f"Cannot load {path}: the file is damaged ({type(error).__name__}: {error})."
        ) from error


def _make_example(entry: dict[str, Any], requires_grad: bool) -> Any:
    if "value" in entry:
        return int(entry["value"])
    layout = decode_layout(entry)
    storage = torch.zeros(
        max(layout.get_storage_size(), 0), dtype=layout.dtype, device=layout.device
    )
    example = storage.as_strided(layout.shape, layout.stride, layout.offset)
    return example.detach().requires_grad_(requires_grad)
