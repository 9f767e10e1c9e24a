"""Hands the nodes of a stage to Inductor, for `module(compiler="inductor")`."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor, fx

from gradsmith import internals
from gradsmith.graph.autodiff import callbacks
from gradsmith.graph.ir.graph import Subgraph
from gradsmith.graph.ir.node import Node, NodeProvenance, Value
from gradsmith.graph.ir.operators import Operator, aten
from gradsmith.graph.ir.traversal import map_leaves, substitute_arguments
from gradsmith.graph.passes.channels_last import (
    RESTORE_LAYOUT,
    find_channels_last_nodes,
    has_four_dims,
    is_unsafe_in_channels_last,
)
from gradsmith.graph.passes.gradient_emission import EMIT
from gradsmith.graph.passes.simplify import AS_STRIDED_OPS
from gradsmith.graph.passes.small_convolutions import (
    is_small_convolution,
    lower_small_convolution,
)
from gradsmith.graph.runtime import kernel_selection
from gradsmith.graph.tracing.options import LSTM_OP

#: Each group of gradients is one Inductor graph, so the groups are larger than by default.
MIN_GROUP_BYTES = 16 << 20
#: Draws eager's random numbers, which `create_graph=True` relies on to repeat the forward.
_DEFAULT_OPTIONS = {"fallback_random": True}
#: The C++ wrapper is one function, and the compiler's time grows faster than its length.
_MAX_CPP_WRAPPER_NODES = 2000

type CompiledGraph = Callable[..., Sequence[Any]]


def compile_with_inductor(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
) -> CompiledGraph:
    """Return a function that computes `graph_module` without autograd, using Inductor.

    It takes tensors with the shapes and strides of `example_inputs`. `options` are
    Inductor's. `graph_module` is not modified.
    """
    inputs = [x.detach() if isinstance(x, Tensor) else x for x in example_inputs]
    with torch.no_grad(), internals.dispatch.enable_autograd_keys():
        compiled: CompiledGraph = internals.fx_graphs.compile_with_inductor(
            graph_module, inputs, _DEFAULT_OPTIONS | dict(options or {})
        )
    return compiled


def fuse_stage(
    stage: Subgraph, channels_last_outputs: Collection[Value] = ()
) -> Subgraph:
    """Return `stage` with each run of supported nodes replaced by one compiled call.

    The call returns only new storages. Views of those and of the inputs stay in the
    stage, where they cost less than in AOTAutograd's wrappers. The stage may return
    `channels_last_outputs` in that layout.
    """
    reversed_nodes: list[Node] = []
    live_values = dict.fromkeys(argument.value for argument in stage.outputs)
    unread_values = set(channels_last_outputs)
    for is_supported, run in groupby(reversed(stage.nodes), _is_supported):
        nodes = list(run)[::-1]
        if is_supported:
            nodes = _fuse_nodes(nodes, live_values, stage.is_symbolic, unread_values)
        for node in reversed(nodes):
            reversed_nodes.append(node)
            live_values |= dict.fromkeys(node.inputs)
            unread_values.difference_update(node.inputs)
    return stage._replace(nodes=reversed_nodes[::-1])


def _is_supported(node: Node) -> bool:
    """Return False for nodes that depend on execution order, layouts or grad mode."""
    op = node.op
    is_ordered = node.has_effect and not op.is_aten and not op.is_random
    is_seeding = op.is_random and not node.outputs
    return not (
        op is EMIT
        or op is callbacks.CALL
        or op.bodies
        or is_ordered
        or is_seeding
        or op.name in AS_STRIDED_OPS
        or op.name.startswith(LSTM_OP)
        or is_unsafe_in_channels_last(node)
    )


def _fuse_nodes(
    nodes: list[Node],
    live_values: Mapping[Value, None],
    is_symbolic: bool,
    channels_last_outputs: set[Value],
) -> list[Node]:
    """Return the nodes that replace `nodes`, whose outputs in `live_values` are used later."""
    required_values = set(live_values)
    views: list[Node] = []
    for node in reversed(nodes):
        if node.op.shares_memory and not required_values.isdisjoint(node.outputs):
            views.insert(0, node)
            required_values.update(node.inputs)
    outputs = [
        value
        for node in nodes
        if not node.op.shares_memory
        for value in node.outputs
        if value in required_values
    ]
    # `find_live_nodes` follows `Value.node`, and so would miss `RESTORE_LAYOUT`.
    fused_nodes: list[Node] = []
    fused_values = set(outputs)
    for node in reversed(nodes):
        if node.has_effect or not fused_values.isdisjoint(node.outputs):
            fused_nodes.append(node)
            fused_values.update(node.inputs)
    fused_nodes.reverse()
    if not fused_nodes:
        return views
    defined_values = {value for node in fused_nodes for value in node.outputs}
    operands = dict.fromkeys(value for node in fused_nodes for value in node.inputs)
    inputs = [value for value in operands if value not in defined_values]
    channels_last_outputs = channels_last_outputs.difference(
        *(view.inputs for view in views)
    )
    make_module = partial(
        _build_graph_module,
        inputs,
        fused_nodes,
        outputs,
        is_symbolic,
        channels_last_outputs,
    )
    function = (
        _DynamicGraph(make_module)
        if is_symbolic
        else _StaticGraph(make_module, _can_use_cpp_wrapper(fused_nodes))
    )
    call = Node(Operator(function.run), inputs, {}, inputs, NodeProvenance())
    call.result = call.outputs = outputs
    return [call, *views]


def _can_use_cpp_wrapper(nodes: Sequence[Node]) -> bool:
    """Return whether Inductor may call its kernels from C++, which is faster than Python.

    That wrapper loses the messages of checks, and calls other operators through Python.
    """
    return len(nodes) <= _MAX_CPP_WRAPPER_NODES and all(
        node.op.is_aten
        and not (node.op.has_effect or node.op.reads_values)
        and all(
            value.layout
            and value.layout.device.type == "cpu"
            and not value.layout.dtype.is_complex
            for value in (*node.inputs, *node.outputs)
        )
        for node in nodes
    )


def _build_graph_module(
    inputs: Sequence[Value],
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    is_symbolic: bool,
    channels_last_outputs: Collection[Value],
) -> fx.GraphModule:
    graph = fx.Graph()
    fx_nodes = {x: graph.placeholder(f"input_{i}") for i, x in enumerate(inputs)}
    channels_last_nodes = {} if is_symbolic else find_channels_last_nodes(nodes)
    channels_last_values = set(chain.from_iterable(channels_last_nodes.values()))

    def get_operand(value: Value, is_channels_last: bool) -> fx.Node:
        if is_channels_last and has_four_dims(value):
            memory_format = torch.channels_last
        elif value in channels_last_values:
            memory_format = torch.contiguous_format
        else:
            return fx_nodes[value]
        return graph.call_function(
            aten.contiguous.default,
            (fx_nodes[value],),
            {"memory_format": memory_format},
        )

    for node in nodes:
        is_channels_last = node in channels_last_nodes
        operands = {x: get_operand(x, is_channels_last) for x in node.inputs}
        results = _add_call(graph, node, operands, is_channels_last)
        fx_nodes.update(zip(node.outputs, results, strict=True))
    graph.output(tuple(get_operand(x, x in channels_last_outputs) for x in outputs))
    return fx.GraphModule({}, graph)


def _add_call(
    graph: fx.Graph, node: Node, operands: dict[Value, fx.Node], is_channels_last: bool
) -> list[fx.Node]:
    """Add `node` to `graph`, and return an FX node for each of its outputs."""
    args, kwargs = substitute_arguments(node, operands)
    if node.op is RESTORE_LAYOUT:
        return args
    if is_channels_last and is_small_convolution(node):
        make_proxy = partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
        arguments = map_leaves(fx.Node, make_proxy, node.op.bind(args, kwargs))
        return [proxy.node for proxy in lower_small_convolution(node, arguments)]
    if torch.backends.mkldnn.enabled and kernel_selection.is_onednn_matmul(node):
        *bias, left, right = args
        weight = graph.call_function(aten.t.default, (right,))
        call = graph.call_function(
            internals.dispatch.call_onednn_linear, (left, weight, *(bias or [None]))
        )
    else:
        call = graph.call_function(node.op.target, tuple(args), kwargs)
    results = []
    for value in node.outputs:
        element = call
        for index in value.path:
            element = graph.call_function(operator.getitem, (element, index))
        results.append(element)
    return results


class _StaticGraph:
    """Compiles a graph on its first call, and again for inputs with other strides.

    The guards fix the strides of the model's inputs, but a saved-tensor hook may not.
    """

    def __init__(
        self, make_module: Callable[[], fx.GraphModule], uses_cpp_wrapper: bool
    ) -> None:
        self._make_module = make_module
        self._options = {"size_asserts": False, "cpp_wrapper": uses_cpp_wrapper}
        self._compiled_graphs: dict[Any, CompiledGraph] = {}
        #: The graph of the last call, with a check of that call's layouts.
        self._last_entry: tuple[Callable[..., bool], CompiledGraph] | None = None

    def run(self, *inputs: Tensor) -> Sequence[Any]:
        entry = self._last_entry
        if entry is None or not entry[0](*inputs):
            key = tuple(map(_get_significant_strides, inputs))
            if key not in self._compiled_graphs:
                self._compiled_graphs[key] = compile_with_inductor(
                    self._make_module(), inputs, self._options
                )
            check = internals.guards.make_tensor_check(inputs)
            entry = self._last_entry = check, self._compiled_graphs[key]
        return entry[1](*inputs)


def _get_significant_strides(tensor: Tensor) -> tuple[int, ...]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(stride for size, stride in pairs if size > 1)


class _DynamicGraph:
    """Compiles through Dynamo, which guards what Inductor assumes about symbolic sizes."""

    def __init__(self, make_module: Callable[[], fx.GraphModule]) -> None:
        self._make_module = make_module

    @cached_property
    def _compiled_graph(self) -> CompiledGraph:
        options: Any = dict(_DEFAULT_OPTIONS)
        return torch.compile(self._make_module().forward, dynamic=True, options=options)

    def run(self, *inputs: Any) -> Sequence[Any]:
        with internals.dispatch.enable_autograd_keys():
            return self._compiled_graph(
                *[x.detach() if isinstance(x, Tensor) else x for x in inputs]
            )
