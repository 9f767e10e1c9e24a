"""Loads a model from a `.pt2` file or from a factory function."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradsmith.errors import GradsmithError
from gradsmith.extract.format.discovery import parse_function_location
from gradsmith.extract.frontend.cpu_adapter import CpuAdapter
from gradsmith.extract.frontend.flat_model import FlatModel
from gradsmith.extract.frontend.graph_conversion import describe_tensor
from gradsmith.graph import Kind
from gradsmith.graph.capture.arguments import Arguments
from gradsmith.graph.loading.archive_reader import is_saved_graphs
from gradsmith.graph.loading.loader import load_model


@dataclass
class LoadedModel:
    model: Callable[..., Any]
    arguments: Arguments
    #: An exported program has no `train()`, so `CpuAdapter` switches each call.
    is_exported: bool
    #: Saved training graphs fix their mode, and the inputs that have a gradient.
    is_saved: bool = False

    @staticmethod
    def load(location: str) -> LoadedModel:
        """Load the model and its example inputs.

        Raise `GradsmithError` if they are invalid.
        """
        function_location = parse_function_location(location)
        if function_location is None and is_saved_graphs(Path(location)):
            return LoadedModel(*load_model(Path(location)), False, is_saved=True)
        loaded: Any
        if function_location is None:
            with open(location, "rb") as file:
                loaded = torch.export.load(file)
        else:
            torch.manual_seed(0)  # The metadata of the weights must be reproducible.
            loaded = _load_function(*function_location)()
        if isinstance(loaded, torch.export.ExportedProgram):
            if loaded.example_inputs is None:
                raise GradsmithError(f"{location} was saved without example inputs")
            loaded = (loaded, *loaded.example_inputs)
        if not (isinstance(loaded, tuple | list) and len(loaded) in (2, 3)):
            raise GradsmithError(
                f"{location} must return (model, args) or (model, args, kwargs)"
            )
        model, args, kwargs = loaded[0], loaded[1], loaded[2] if len(loaded) > 2 else {}
        if is_exported := isinstance(model, torch.export.ExportedProgram):
            model = model.module(check_guards=False)
        if not callable(model):
            raise GradsmithError(
                f"{location} returned a non-callable {type(model).__name__} as the model"
            )
        args = (args,) if isinstance(args, Tensor) else args
        return LoadedModel(model, Arguments(model, args, kwargs), is_exported)

    def make_flat_model(self, training: bool) -> FlatModel:
        """Flatten the model.

        Floating-point inputs and unfrozen parameters are trainable.
        """
        model, arguments = self.model, self.arguments
        state: list[tuple[Kind, str, Tensor]] = []
        if isinstance(model, nn.Module):
            state += [
                (Kind.PARAMETER, *named_tensor)
                for named_tensor in model.named_parameters()
            ]
            state += [
                (Kind.BUFFER, *named_tensor) for named_tensor in model.named_buffers()
            ]
        state_names = [name for _, name, _ in state]
        # Prefix an argument whose name collides with a parameter or buffer.
        tensors = state + [
            (Kind.INPUT, f"input.{name}" if name in state_names else name, tensor)
            for name, tensor in arguments.leaves
        ]

        def call_with_state(*args: Any, **kwargs: Any) -> Any:
            if not isinstance(model, nn.Module):
                return model(*args, **kwargs)
            if not (self.is_exported or self.is_saved):
                model.train(training)
            return torch.func.functional_call(model, state_tensors, args, kwargs)

        def call_model(*flat_inputs: Tensor) -> Any:
            state_tensors.update(zip(state_names, flat_inputs, strict=False))
            inputs = arguments.structure.unflatten(
                iter(flat_inputs[len(state_names) :])
            )
            result = arguments.call(call_with_state, inputs)
            for name, tensor in zip(state_names, flat_inputs, strict=False):
                if state_tensors[name] is not tensor:  # The model reassigned a buffer.
                    tensor.detach().copy_(state_tensors[name].detach())
            return result

        state_tensors: dict[str, Tensor] = {}
        metas = [describe_tensor(name, tensor) for _, name, tensor in tensors]
        trainable_names = {
            name
            for (kind, name, tensor), meta in zip(tensors, metas, strict=True)
            if tensor.requires_grad
            or (kind == Kind.INPUT and meta.is_differentiable and not self.is_saved)
        }
        kinds = [kind for kind, _, _ in tensors]
        adapter = CpuAdapter(training and self.is_exported)
        return FlatModel(call_model, metas, kinds, trainable_names, adapter)


def _load_function(module: str, name: str) -> Any:
    is_file = module.endswith(".py")
    sys.path.insert(0, os.path.dirname(module) if is_file else os.getcwd())
    namespace = (
        runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    )
    if not callable(namespace.get(name)):
        raise GradsmithError(f"{module} has no function `{name}`")
    return namespace[name]
