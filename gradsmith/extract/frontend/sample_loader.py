"""Loads a GraphNet sample directory without allocating its tensors."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradsmith.errors import GradsmithError
from gradsmith.extract.format.sample_files import (
    INPUT_META_FILE,
    MARKER_FILE,
    MODEL_FILE,
    WEIGHT_META_FILE,
    SampleFiles,
    read_sample_files,
    read_signature,
)
from gradsmith.extract.format.tensor_meta import TensorMeta, parse_metas
from gradsmith.extract.frontend.cpu_adapter import CpuAdapter
from gradsmith.extract.frontend.flat_model import FlatModel, set_parameter_names
from gradsmith.graph import Kind


@dataclass
class ParsedSample:
    """The `forward` method of a sample, and the metadata of its arguments."""

    forward: Callable[..., Any]
    metas: list[TensorMeta]
    parameter_names: set[str]
    #: The recorded value of each `SymInt` argument.
    size_arguments: dict[str, int]

    @staticmethod
    def parse(files: SampleFiles, directory: str) -> ParsedSample:
        """Execute the model source in `files`, and parse its metadata.

        Raise `GradsmithError`, located in `directory`, if the sample is incomplete or
        invalid.
        """
        for name in (MODEL_FILE, WEIGHT_META_FILE):
            if name not in files:
                raise GradsmithError(f"{directory} has no {name}")
        _check_framework(files, directory)
        metas_by_name = {
            meta.name: meta
            for name in (INPUT_META_FILE, WEIGHT_META_FILE)
            for meta in parse_metas(files.get(name, b""), f"{directory}/{name}")
        }
        namespace: dict[str, Any] = {"__name__": "sample"}
        exec(
            compile(
                files[MODEL_FILE],
                f"{directory}/{MODEL_FILE}",
                "exec",
                dont_inherit=True,
            ),
            namespace,
        )
        if "GraphModule" not in namespace:
            raise GradsmithError(
                f"{directory}/{MODEL_FILE} defines no class GraphModule"
            )
        sample = ParsedSample(namespace["GraphModule"]().forward, [], set(), {})
        for name, parameter in inspect.signature(sample.forward).parameters.items():
            if name not in metas_by_name:
                raise GradsmithError(
                    f"{directory}/{WEIGHT_META_FILE} does not describe `{name}`"
                )
            meta = metas_by_name[name]
            sample.metas.append(meta)
            if parameter.annotation is nn.Parameter:
                sample.parameter_names.add(name)
            elif parameter.annotation is torch.SymInt and meta.data:
                sample.size_arguments[name] = int(meta.data[0])
        return sample

    def make_flat_model(self, training: bool) -> FlatModel:
        """Flatten the sample. `SymInt`s are constant, and all floats are trainable."""
        tensor_metas = [
            meta for meta in self.metas if meta.name not in self.size_arguments
        ]

        def call_forward(*tensors: Tensor) -> Any:
            remaining_tensors = iter(tensors)
            size_arguments = self.size_arguments
            return self.forward(
                *[
                    (
                        size_arguments[meta.name]
                        if meta.name in size_arguments
                        else next(remaining_tensors)
                    )
                    for meta in self.metas
                ]
            )

        adapter = CpuAdapter(training)
        adapter.specialized_values |= self.size_arguments
        return FlatModel(
            call_forward,
            [
                meta._replace(original_name=meta.name, stride=None)
                for meta in tensor_metas
            ],
            [
                Kind.PARAMETER if meta.name in self.parameter_names else Kind.INPUT
                for meta in tensor_metas
            ],
            {meta.name for meta in tensor_metas if meta.is_differentiable},
            adapter,
        )


def _check_framework(files: SampleFiles, directory: str) -> None:
    try:
        framework = json.loads(files.get(MARKER_FILE) or "{}").get("framework", "torch")
    except (ValueError, AttributeError):
        raise GradsmithError(
            f"{directory}/{MARKER_FILE} is not a JSON object"
        ) from None
    if framework != "torch":
        raise GradsmithError(f"{directory} is a sample for {framework}, not for torch")


@dataclass
class LoadedSample:
    """A sample as a module. `build_backward(module, args)` builds its graphs."""

    #: Runs on the CPU regardless of the recorded device. Returns a list of tensors.
    module: nn.Module
    #: Positional meta tensors. The floats of an original sample require grad.
    args: tuple[Tensor, ...]
    names: tuple[str, ...]
    #: The content of signature.json, if `gradsmith extract` wrote this graph.
    signature: dict[str, Any] | None


def load_sample(folder: str | os.PathLike[str]) -> LoadedSample:
    """Load the original or extracted sample in the directory `folder`.

    This executes its model.py. Raise `GradsmithError` if the sample is invalid.
    """
    location = os.path.abspath(folder)
    files = read_sample_files(Path(location))
    signature = read_signature(files, location)
    flat_model = ParsedSample.parse(files, location).make_flat_model(training=False)
    if signature is None and flat_model.trainable_names:
        flat_model.find_mutated_inputs()
    names = tuple(meta.name for meta in flat_model.metas)

    def forward(*args: Tensor) -> list[Tensor]:
        return flat_model.run(*args)

    set_parameter_names(forward, names)
    module = nn.Module()
    module.forward = forward
    return LoadedSample(
        module, tuple(flat_model.make_meta_inputs(signature is None)), names, signature
    )
