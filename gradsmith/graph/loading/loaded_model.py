"""The module that stands in for a saved model. It runs only while it is traced."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor, nn

from gradsmith import internals
from gradsmith.errors import GradsmithError
from gradsmith.graph.export.manifest import encode_structure
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.pytree import flatten
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import map_leaves
from gradsmith.graph.loading.archive_reader import StoredGraphs
from gradsmith.graph.loading.containers import check_same_structure, decode_structure
from gradsmith.graph.loading.input_checks import InputChecker, make_mismatch_error
from gradsmith.graph.loading.replay import Replay
from gradsmith.graph.tracing.tracer import Tracer


class LoadedModel(nn.Module):
    """Has the parameters, buffers and call signature of the model that was saved."""

    #: Each file gets a subclass that sets this, and whose `forward` has its signature.
    get_stored_graphs: Any

    def __init__(self) -> None:
        super().__init__()
        stored: StoredGraphs = self.get_stored_graphs()
        manifest, aliases = stored.manifest, []
        for entry in manifest["inputs"]:
            if _is_registered(entry, manifest):
                tensor = stored.tensors.pop(entry["index"])
                if entry["kind"] == Kind.PARAMETER:
                    tensor = nn.Parameter(tensor, requires_grad=False)
                tensor.requires_grad_(entry["index"] in manifest["wrt"])
                name, *other_names = entry["names"]
                self._register_tensor(name, tensor, entry["persistent"])
                aliases += [(x, tensor, entry["persistent"]) for x in other_names]
        for (
            alias
        ) in aliases:  # These come last, so that they do not reorder the modules.
            self._register_tensor(*alias)
        self.train(manifest["training"] is not False)

    def _register_tensor(self, path: str, tensor: Tensor, is_persistent: bool) -> None:
        *module_names, name = path.split(".")
        module: nn.Module = self
        for module_name in module_names:
            if module_name not in internals.modules.get_children(module):
                module.add_module(module_name, nn.Module())
            module = module.get_submodule(module_name)
        if isinstance(tensor, nn.Parameter):
            module.register_parameter(name, tensor)
        else:
            module.register_buffer(name, tensor, is_persistent)


def make_loaded_model(stored: StoredGraphs) -> LoadedModel:
    """Return a model that holds the tensors of `stored`, and replays its graphs."""
    positional_names = stored.manifest["positional_names"]
    keyword_names = [
        name
        for name in stored.manifest["arguments"]["keys"]
        if name not in positional_names
    ]
    signature = inspect.Signature(
        [inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)]
        + [
            inspect.Parameter(
                name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None
            )
            for name in positional_names + keyword_names
        ]
    )

    def forward(self: LoadedModel, /, *args: Any, **kwargs: Any) -> Any:
        _, *arguments = signature.bind(self, *args, **kwargs).arguments.items()
        return _trace_call(self, stored, dict(arguments))

    vars(forward)["__signature__"] = signature
    members = {"forward": forward, "get_stored_graphs": staticmethod(lambda: stored)}
    model: LoadedModel = type(LoadedModel.__name__, (LoadedModel,), members)()
    return model


def _is_registered(entry: dict[str, Any], manifest: dict[str, Any]) -> bool:
    """A constant that the graphs never write becomes a literal instead."""
    if entry["kind"] == Kind.CONSTANT:
        return entry["index"] in manifest["mutations"] + manifest["wrt"]
    return bool(entry["kind"] != Kind.INPUT)


def _trace_call(
    model: LoadedModel, stored: StoredGraphs, arguments: dict[str, Any]
) -> Any:
    manifest, tracer = stored.manifest, internals.dispatch.get_active_mode()
    if not isinstance(tracer, Tracer):
        raise GradsmithError("A loaded model runs only through `graphs.module()`.")
    if manifest["training"] not in (None, model.training):
        modes = ("eval mode", "train mode")
        raise make_mismatch_error(
            f"the module is in {modes[model.training]}", modes[not model.training]
        )
    leaves: list[tuple[str, Any]] = []
    structure = flatten(arguments, leaves, manifest["dynamic_dims"])
    check_same_structure(encode_structure(structure), manifest["arguments"])
    leaves_by_path = dict(leaves)
    items = {
        index: tracer.wrap_constant(tensor) for index, tensor in stored.tensors.items()
    }
    for entry in manifest["inputs"]:
        if entry["kind"] == Kind.INPUT:
            items[entry["index"]] = leaves_by_path[entry["names"][0]]
        elif _is_registered(entry, manifest):
            items[entry["index"]] = operator.attrgetter(entry["names"][0])(model)
    tracer.update_provenance()
    inputs = dict(zip(items, tracer.read_values(items.values()), strict=True))
    inputs = InputChecker(manifest, tracer.tape).conform_inputs(inputs)
    if not torch.is_grad_enabled():
        inputs = map_leaves(Value, tracer.tape.detach, inputs)
    results = [
        tracer.wrap_attached(result) if isinstance(result, Value) else result
        for result in Replay(stored).record_forward(tracer.tape, inputs)
    ]
    for index, result in zip(manifest["mutations"], results, strict=False):
        with torch.set_grad_enabled(result.requires_grad):
            items[index].copy_(result)
    outputs = results[len(manifest["mutations"]) :]
    return decode_structure(manifest["outputs"], iter(outputs))
