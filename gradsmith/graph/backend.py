"""The `torch.compile` backend "gradsmith"."""

import re
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module

from gradsmith import internals
from gradsmith.errors import SharedMemory, UnsupportedError
from gradsmith.graph.api import build_from_arguments
from gradsmith.graph.capture.arguments import Arguments
from gradsmith.graph.runtime.dispatcher import Call
from gradsmith.graph.tracing.options import BuildOptions

_CONTEXT_FUNCTION = re.compile(
    r"^_(enter|exit)_|_enabled$|_nesting$|_hooks_(dis|en)able$"
)


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
) -> Any:
    """Return a function that runs the Dynamo `graph` through built graphs.

    `options` may hold `primitives`, `strict` and `makers`.
    """
    return _CompiledGraph(graph, BuildOptions(**options or {})).run


def _split_around(
    graph: fx.GraphModule, node: fx.Node, options: BuildOptions, cause: str
) -> Callable[..., Any]:
    """Split `graph` in three, and leave only the submodule with `node` to PyTorch."""
    warnings.warn(
        f"gradsmith falls back to PyTorch for `{node.name}`: {cause}", stacklevel=2
    )
    nodes = list(graph.graph.nodes)
    start = end = nodes.index(node)
    context_indices = [
        index
        for index, graph_node in enumerate(nodes)
        if _is_context_switch(graph_node)
    ]
    if context_indices and context_indices[0] <= start <= context_indices[-1]:
        start, end = context_indices[0], context_indices[-1]
    partition_indices = {
        graph_node: (index >= start) + (index > end)
        for index, graph_node in enumerate(nodes)
    }
    split_graph = split_module(
        graph, graph, partition_indices.__getitem__, keep_original_order=True
    )
    for name, submodule in list(split_graph.named_children()):
        if name in ("submod_0", "submod_2") and isinstance(submodule, fx.GraphModule):
            delattr(split_graph, name)
            setattr(split_graph, name, _CompiledGraph(submodule, options).run)
    return split_graph.forward


def _is_context_switch(node: fx.Node) -> bool:
    """Return whether `node` enters or exits a grad mode, autocast or a transform."""
    name = getattr(node.target, "__name__", "")
    return node.op == "call_function" and bool(_CONTEXT_FUNCTION.search(name))


def _find_failed_node(
    graph: fx.GraphModule, error: BaseException | None
) -> fx.Node | None:
    """Return the node of `graph` that raised `error` or its cause, or None."""
    code = graph.forward.__code__
    while error is not None:
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_code is code:
                return internals.fx_graphs.index_nodes_by_line(graph).get(
                    line - code.co_firstlineno
                )
        error = error.__cause__
    return None


class _CompiledGraph:
    """Builds at the first call, under the caller's grad mode and autocast state."""

    def __init__(self, graph: fx.GraphModule, options: BuildOptions) -> None:
        self._graph, self._options = graph, options
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._example_values = [node.meta.get("example_value") for node in placeholders]
        # Dynamo passes a float that has changed before as a tensor, and calls item().
        self._float_indices = [
            index
            for index, node in enumerate(placeholders)
            if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
            and any(user.target == "item" for user in node.users)
        ]
        self._call: Call | None = None
        #: Runs in place of built graphs after the build raised `UnsupportedError`.
        self._fallback: Callable[..., Any] | None = None

    def run(self, *inputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._graph(*inputs)
        args = list(inputs)
        for index in self._float_indices:
            args[index] = args[index].item()
        if not any(
            isinstance(argument, Tensor) and argument.requires_grad for argument in args
        ):
            return self._graph(*inputs)
        if self._fallback is not None:
            return self._fallback(*inputs)
        try:
            return self._run_built_graphs(args, inputs)
        except SharedMemory:
            # A graph break left a tensor and its view as separate inputs.
            return self._graph(*inputs)

    def _run_built_graphs(self, args: list[Any], inputs: Sequence[Any]) -> Any:
        if self._call is None:
            arguments = Arguments(self._forward, args, {})
            arguments.copy_dynamic_dims(self._example_values, {}, {})
            try:
                graphs = build_from_arguments(
                    self._forward, arguments, None, self._options
                )
            except UnsupportedError as error:
                if self._options.strict:
                    raise
                self._fallback = self._make_fallback(error)
                return self._fallback(*inputs)
            self._call = graphs.make_call(rebuild=True)
            self._call.captured.release_arguments()
        return self._call(*args)

    def _make_fallback(self, error: UnsupportedError) -> Callable[..., Any]:
        if (node := _find_failed_node(self._graph, error)) is not None:
            return _split_around(self._graph, node, self._options, str(error))
        warnings.warn(
            f"gradsmith falls back to PyTorch for a graph: {error}", stacklevel=2
        )
        return self._graph

    def _forward(self, *args: Any) -> Any:
        inputs = list(args)
        for index in self._float_indices:
            inputs[index] = torch.tensor(inputs[index], dtype=torch.float64)
        return self._graph.forward(*inputs)
