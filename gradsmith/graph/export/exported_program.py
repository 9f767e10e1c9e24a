"""Wraps a functional FX graph in an `ExportedProgram`, without tracing it again."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.autodiff import callbacks
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.tracing import mutable_ops

_INPUT_KINDS = {
    Kind.PARAMETER: specs.InputKind.PARAMETER,
    Kind.BUFFER: specs.InputKind.BUFFER,
    Kind.CONSTANT: specs.InputKind.CONSTANT_TENSOR,
}
_MUTATION_KINDS = {
    specs.InputKind.PARAMETER: specs.OutputKind.PARAMETER_MUTATION,
    specs.InputKind.BUFFER: specs.OutputKind.BUFFER_MUTATION,
    specs.InputKind.USER_INPUT: specs.OutputKind.USER_INPUT_MUTATION,
}


class ProgramInput(NamedTuple):
    """One placeholder of a graph that is exported."""

    kind: Kind
    #: The name of a parameter, buffer or constant, or of an argument.
    name: str
    #: The value of a parameter, buffer or constant.
    tensor: Tensor | None = None

    @property
    def is_state(self) -> bool:
        return self.kind in _INPUT_KINDS


class FlatProgram(NamedTuple):
    """A graph with a flat tuple of outputs, and the meaning of its inputs and outputs."""

    graph: fx.Graph
    #: The state comes first.
    inputs: list[ProgramInput]
    #: For each of the first outputs, the index of the input whose new value it is.
    mutated_indices: list[int]
    #: The names of the other outputs.
    output_names: list[str]


def build_exported_program(
    program: FlatProgram,
    call: tuple[Sequence[Any], dict[str, Any]] | None = None,
    returns_tuple: bool = True,
) -> ExportedProgram:
    """Return `program` as an ExportedProgram, which takes ownership of its graph.

    Args:
        program: The graph. Each state tensor must have values.
        call: The args and kwargs of the program, with the placeholder of each input in
            its place. By default, the inputs are positional.
        returns_tuple: False if the only output is returned by itself.
    """
    graph = program.graph
    _replace_unexportable_calls(graph)
    placeholders = list(graph.find_nodes(op="placeholder"))
    state_count = sum(entry.is_state for entry in program.inputs)
    specs_by_node = {}
    state_dict: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    for index, node in enumerate(placeholders[:state_count]):
        kind, name, tensor = program.inputs[index]
        tensor = check_has_values(name, tensor).detach()
        # Compilers run the graph on the real weights under this mode.
        node.meta["val"].fake_mode.allow_non_fake_inputs = True
        if kind == Kind.CONSTANT and index not in program.mutated_indices:
            constants[name := node.name] = tensor
        elif kind == Kind.PARAMETER:
            state_dict[name] = nn.Parameter(tensor, requires_grad=False)
        else:
            kind, state_dict[name] = Kind.BUFFER, tensor
        persistent = True if kind == Kind.BUFFER else None
        specs_by_node[node] = specs.InputSpec(
            _INPUT_KINDS[kind], _describe_argument(node), name, persistent
        )
    args, kwargs = call or (placeholders[state_count:], {})
    leaves, in_spec = internals.modules.flatten_tree((tuple(args), kwargs))
    for node in _order_placeholders(graph, leaves):
        specs_by_node[node] = specs.InputSpec(
            specs.InputKind.USER_INPUT, _describe_argument(node), None
        )

    outputs = graph.output_node().args[0]
    assert isinstance(outputs, Sequence)
    output_specs = [
        specs.OutputSpec(specs.OutputKind.USER_OUTPUT, _describe_argument(node), None)
        for node in outputs
    ]
    for output_spec, index in zip(output_specs, program.mutated_indices, strict=False):
        input_spec = specs_by_node[placeholders[index]]
        output_spec.kind = _MUTATION_KINDS[input_spec.kind]
        output_spec.target = input_spec.target or placeholders[index].name
    result = tuple(program.output_names) if returns_tuple else program.output_names[0]
    _, out_spec = internals.modules.flatten_tree(result)
    return ExportedProgram(
        nn.Module(),
        graph,
        specs.ExportGraphSignature(list(specs_by_node.values()), output_specs),
        state_dict,
        _collect_size_ranges(node.meta["val"] for node in placeholders),
        [ModuleCallEntry("", ModuleCallSignature([], [], in_spec, out_spec))],
        constants=constants,
    )


def check_has_values(name: str, tensor: Tensor | None) -> Tensor:
    if tensor is None or tensor.is_meta or internals.fake_tensors.is_fake(tensor):
        raise UnsupportedError(
            f"`{name}` is a meta or fake tensor, so it has no values to export. Build "
            "the graphs from a model with real weights."
        )
    return tensor


def _replace_unexportable_calls(graph: fx.Graph) -> None:
    """Respell the size functions that export rejects, and raise for Python callbacks."""
    for node in graph.find_nodes(op="call_function", target=callbacks.CALL.target):
        info = node.meta["gradsmith"]
        raise UnsupportedError(
            f"The graphs call the Python code of {info.fallback or 'a hook'}, which a "
            "file cannot hold. Give it a rule, or write it with tensor ops only."
        )
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) == mutable_ops.NAMESPACE:
            raise UnsupportedError(
                f"The graphs call {node.target}, the functional form of a custom op that "
                "writes to its arguments. It exists only in this process."
            )
    if graph.find_nodes(op="get_attr"):
        raise UnsupportedError(
            "A file cannot hold the subgraphs of torch.cond or scan."
        )
    for node in graph.find_nodes(op="call_function", target=operator.pos):
        node.target, node.args = operator.add, (*node.args, 0)
    for node in graph.find_nodes(op="call_function", target=math.sqrt):
        node.target = torch.sym_sqrt


def _order_placeholders(graph: fx.Graph, leaves: Sequence[Any]) -> list[fx.Node]:
    """Make `leaves` the last placeholders, with a new one for each constant among them."""
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    nodes = []
    for leaf in leaves:
        if not isinstance(node := leaf, fx.Node):
            if not (leaf is None or isinstance(leaf, (int, float, str))):
                raise UnsupportedError(
                    f"An exported program cannot take a {type(leaf).__name__}."
                )
            node = graph.create_node("placeholder", "constant_argument")
            node.target, node.meta["val"] = node.name, specs.ConstantArgument("", leaf)
        first_call.prepend(node)
        nodes.append(node)
    return nodes


def _describe_argument(node: Any) -> Any:
    match value := node.meta["val"]:
        case specs.ConstantArgument():
            node.meta["val"] = value.value
            return specs.ConstantArgument(node.name, value.value)
        case torch.SymInt() | int():
            return specs.SymIntArgument(node.name)
        case torch.SymFloat():
            return specs.SymFloatArgument(node.name)
        case torch.SymBool():
            return specs.SymBoolArgument(node.name)
    return specs.TensorArgument(node.name)


def _collect_size_ranges(values: Iterable[Any]) -> dict[Any, Any]:
    """Return the range of each symbol in the sizes of `values`."""
    sizes: list[Any] = [
        size.node
        for value in values
        for size in (value.shape if isinstance(value, Tensor) else [value])
        if isinstance(size, torch.SymInt)
    ]
    return {
        symbol: size.shape_env.var_to_range[symbol]
        for size in sizes
        for symbol in size.expr.free_symbols
    }
