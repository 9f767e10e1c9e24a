"""Converts FX graphs to a diagram, without running or modifying them."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import fx, nn

from gradsmith import internals
from gradsmith.graph.ir.operators import get_operator
from gradsmith.view.diagram import (
    STATE_KINDS,
    Argument,
    Edge,
    Graph,
    IndexPath,
    Node,
    Result,
)
from gradsmith.view.source_location import (
    get_module_path,
    get_source_location,
    split_module_path,
)
from gradsmith.view.value_formatting import (
    build_results,
    format_argument,
    format_attribute_access,
    format_opaque,
    get_callable_names,
    get_recorded_value,
    infer_value,
    is_identifier,
    is_sequence,
)


class SignatureEntry(NamedTuple):
    """Describes one input or output of a graph."""

    #: The value for `Node.kind`, or "saved" for a value saved for the backward.
    kind: str
    #: The name of the value in the model.
    target: str = ""
    #: The name in the signature. A saved value has the same one in both phases.
    slot_name: str = ""
    #: The example value to use if a pass removed the placeholder's metadata.
    example_value: Any = None


class AnnotatedModule(NamedTuple):
    """A graph module with its signature: inputs by node name, and outputs in order."""

    module: fx.GraphModule
    inputs: Mapping[str, SignatureEntry]
    outputs: Sequence[SignatureEntry]


class _ValueReference(NamedTuple):
    """The results of `node` under `index_path`, which the variable `name` holds."""

    name: str
    node: Node
    index_path: IndexPath = ()

    def find_result_indices(self) -> list[int]:
        """Return the indices of the referenced results in `node.results`."""
        results, path = self.node.results, self.index_path
        if not path:
            return list(range(len(results)))
        # Fast path for an element of a flat tuple.
        if path[0] < len(results) and results[path[0]].index_path == path:
            return [path[0]]
        return [
            index
            for index, result in enumerate(results)
            if result.index_path[: len(path)] == path
        ]

    def mark_saved(self) -> None:
        for index in self.find_result_indices():
            self.node.results[index].is_saved = True


class _Callee(NamedTuple):
    label: str
    qualified_name: str
    code: str
    parameter_names: Sequence[str] = ()
    is_view: bool = False
    returns_sequence: bool = False


@lru_cache(maxsize=4096)
def _describe_op_overload(overload: Any) -> _Callee:
    op = get_operator(overload)
    return_types = [str(returned.type) for returned in op.returns]
    return _Callee(
        *get_callable_names(overload),
        [parameter.name for parameter in op.parameters],
        op.shares_memory,
        len(return_types) > 1 or return_types == ["List[Tensor]"],
    )


def _describe_function(target: Any) -> _Callee:
    if internals.dispatch.get_schema(target) is not None:
        return _describe_op_overload(target)
    return _Callee(*get_callable_names(target))


class FxReader:
    """Builds `graph` from one FX graph, or from a forward graph and its backward graph.

    The reader of a subgraph takes the reader of the enclosing graph as `parent`.
    """

    def __init__(self, name: str, parent: FxReader | None = None) -> None:
        self.graph = Graph(name)
        self._references: dict[fx.Node, _ValueReference] = {}
        self._used_names: set[str] = set()
        self._saved_by_slot_name: dict[str, _ValueReference] = {}
        self._state_targets: set[str] = set()
        self._node_values: dict[fx.Node, Any] = {}
        self._subgraph_prefix = f"{name}." if parent else ""
        self._subgraphs: dict[fx.Graph, Graph] = parent._subgraphs if parent else {}

    def read_module(self, annotated: AnnotatedModule, phase: str = "") -> None:
        """Append the nodes of `annotated.module` to `graph`, in `phase`.

        A saved input gets no node if a previously read module returned it: its users
        are connected directly to the node that produced it.
        """
        for fx_node in annotated.module.graph.nodes:
            entry = annotated.inputs.get(fx_node.name)
            if (
                entry is not None
                and entry.kind == "saved"
                and entry.slot_name in self._saved_by_slot_name
            ):
                self._references[fx_node] = self._saved_by_slot_name[entry.slot_name]
                self._node_values[fx_node] = get_recorded_value(fx_node)
            elif fx_node.op == "output":
                self._read_outputs(fx_node, annotated.outputs, phase)
            else:
                if not self._try_merge_getitem(fx_node):
                    self._read_node(annotated.module, fx_node, entry, phase)
                if getattr(fx_node.meta.get("gradsmith"), "saved", False):
                    self._references[fx_node].mark_saved()

    def _reserve_name(self, name: str) -> str:
        """Return an unused Python identifier derived from `name`, and mark it as used."""
        if not is_identifier(name):
            name = "_" + re.sub(r"\W", "_", name, flags=re.ASCII)
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name

    def _assign_role(self, node: Node, kind: str, target: str) -> None:
        """Set the kind, target and label of an input, output or attribute node.

        Model state, its gradient and its mutation also get the state's module path.
        """
        node.kind, node.target, short_name = kind, target, target
        if kind in STATE_KINDS:
            self._state_targets.add(target)
        is_state_role = kind in (*STATE_KINDS, "gradient", "mutation")
        if is_state_role and target in self._state_targets:
            path = split_module_path(target) or ("",)
            node.module_path, short_name = path[:-1] or node.module_path, path[-1]
        node.label = f"{kind} {short_name}".rstrip()

    def _try_merge_getitem(self, fx_node: fx.Node) -> bool:
        """Merge a `getitem` on a sequence into the node that returns the sequence.

        Returns False if `fx_node` is anything else, such as indexing of a tensor.
        """
        if fx_node.target is not operator.getitem or len(fx_node.args) != 2:
            return False
        container, index = fx_node.args
        if not isinstance(container, fx.Node) or not isinstance(index, int):
            return False
        _, producer, container_path = self._resolve_reference(container)
        elements = self._node_values[container]
        if not is_sequence(elements) or not -len(elements) <= index < len(elements):
            return False
        self._node_values[fx_node] = elements[index]
        index_path = (*container_path, index % len(elements))
        name = self._reserve_name(fx_node.name)
        self._references[fx_node] = _ValueReference(name, producer, index_path)
        producer.getitems.append((name, index_path))
        return True

    def _resolve_reference(self, fx_node: fx.Node) -> _ValueReference:
        """Return the reference for `fx_node`. If it is unread, add an "undefined" node."""
        if fx_node not in self._references:
            # A pass left a use before its definition, or a use of another graph's node.
            name = self._reserve_name(fx_node.name)
            label = f"undefined {fx_node.name}"
            node = Node(name, "undefined", "get_attr", label, name)
            node.code, node.results = format_opaque("undefined"), [Result()]
            self.graph.nodes.append(node)
            self._references[fx_node] = _ValueReference(name, node)
            self._node_values[fx_node] = None
        return self._references[fx_node]

    def _read_node(
        self,
        module: fx.GraphModule,
        fx_node: fx.Node,
        entry: SignatureEntry | None,
        phase: str,
    ) -> None:
        """Append a node for a placeholder, an attribute or a call."""
        name = self._reserve_name(fx_node.name)
        node = Node(name, "op", fx_node.op, "", "", phase=phase)
        if provenance := fx_node.meta.get("gradsmith"):
            node.phase = phase or provenance.phase
            node.module_path = split_module_path(provenance.module)
            node.source_location = provenance.source
            node.forward_node_name = provenance.forward
            node.rule, node.fallback = provenance.rule, provenance.fallback
        else:
            node.module_path = get_module_path(fx_node)
            node.source_location = get_source_location(fx_node)
        value = get_recorded_value(fx_node)
        if fx_node.op == "placeholder":
            entry = entry or SignatureEntry("input")
            self._assign_role(node, entry.kind, entry.target or str(fx_node.target))
            value = entry.example_value if value is None else value
        elif fx_node.op == "get_attr":
            attribute = self._read_get_attr(module, str(fx_node.target), node)
            value = attribute if value is None and node.subgraph is None else value
        else:
            callee = self._read_call(module, fx_node, node)
            if value is None:
                value = infer_value(fx_node, self._node_values)
            if value is None and callee.returns_sequence:
                value = _make_unknown_results(fx_node)
        node.results = build_results(value)
        self._node_values[fx_node] = value
        self._references[fx_node] = _ValueReference(node.name, node)
        self.graph.nodes.append(node)

    def _fetch_attribute(self, module: fx.GraphModule, target: str, node: Node) -> Any:
        """Return the attribute `target` of `module`, or None if it does not exist.

        Sets `node.code`, and `node.subgraph` if the attribute is a graph module.
        """
        attribute_names = target.split(".")
        node.code = format_attribute_access("self", attribute_names)
        attribute: Any = module
        for name in attribute_names:
            attribute = getattr(attribute, name, None)
        if isinstance(attribute, fx.GraphModule):
            if attribute.graph not in self._subgraphs:
                reader = FxReader(self._make_subgraph_name(target), self)
                self._subgraphs[attribute.graph] = reader.graph
                reader.read_module(AnnotatedModule(attribute, {}, ()), node.phase)
            node.subgraph = self._subgraphs[attribute.graph]
        return attribute

    def _make_subgraph_name(self, target: str) -> str:
        name = self._subgraph_prefix + target
        while any(graph.name == name for graph in self._subgraphs.values()):
            name += "_"
        return name

    def _read_get_attr(self, module: fx.GraphModule, target: str, node: Node) -> Any:
        """Set the role of `node` from the attribute `target`, and return the attribute."""
        attribute = self._fetch_attribute(module, target, node)
        if node.subgraph is not None:
            kind = "graph"
        elif isinstance(attribute, nn.Parameter):
            kind = "parameter"
        else:
            kind = "buffer" if _is_buffer(module, target) else "constant"
        self._assign_role(node, kind, target)
        return attribute

    def _read_call(
        self, module: fx.GraphModule, fx_node: fx.Node, node: Node
    ) -> _Callee:
        """Copy the callee and the arguments of `fx_node` to `node`. Return the callee."""
        if fx_node.op == "call_module":
            submodule = self._fetch_attribute(module, str(fx_node.target), node)
            callee = _Callee(type(submodule).__name__, str(fx_node.target), node.code)
        elif fx_node.op == "call_method":
            callee = _Callee(f".{fx_node.target}", str(fx_node.target), "")
        else:
            callee = _describe_function(fx_node.target)
        node.label, node.target, node.code, parameter_names, node.is_view, _ = callee
        for index, argument in enumerate(fx_node.args):
            is_named = index < len(parameter_names)
            name = parameter_names[index] if is_named else f"arg{index}"
            self._add_argument(node, name, argument, is_keyword=False)
        for name, argument in fx_node.kwargs.items():
            self._add_argument(node, name, argument, is_keyword=True)
        return callee

    def _add_argument(
        self, node: Node, name: str, argument: Any, is_keyword: bool
    ) -> None:
        """Append `argument` to `node`, with an input edge for each result that it uses."""

        def connect_operand(operand: fx.Node) -> str:
            reference = self._resolve_reference(operand)
            for result_index in reference.find_result_indices():
                node.input_edges.append(Edge(reference.node, result_index, name))
            return reference.name

        code = format_argument(argument, connect_operand)
        is_literal = not isinstance(argument, fx.Node)
        node.arguments.append(Argument(name, code, is_keyword, is_literal))

    def _read_outputs(
        self, output_node: fx.Node, entries: Sequence[SignatureEntry], phase: str
    ) -> None:
        """Append a node for each returned value, except saved values, which are marked.

        `entries` is ignored if its length differs from the number of returned values.
        """
        leaves = list(_iter_leaves(output_node.args[0] if output_node.args else None))
        if len(entries) != len(leaves):
            entries = [SignatureEntry("output", key_path) for key_path, _ in leaves]
        counts_by_kind: Counter[str] = Counter()
        for entry, (_, leaf) in zip(entries, leaves, strict=True):
            is_node = isinstance(leaf, fx.Node)
            reference = self._resolve_reference(leaf) if is_node else None
            if entry.kind == "saved":
                if reference is not None:
                    reference.mark_saved()
                    self._saved_by_slot_name[entry.slot_name] = reference
                continue
            index = counts_by_kind[entry.kind]
            counts_by_kind[entry.kind] += 1
            name = self._reserve_name(f"{entry.kind}_{index}")
            node = Node(name, "", "output", "", "")
            node.phase = phase or (reference.node.phase if reference else "")
            self._assign_role(node, entry.kind, entry.target or str(index))
            self._add_argument(node, "value", leaf, is_keyword=False)
            node.results = build_results(self._node_values[leaf] if is_node else leaf)
            self.graph.nodes.append(node)


def _iter_leaves(value: Any, key_path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested containers, after its space-separated keys."""
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_leaves(item, f"{key_path} {key}".lstrip())
    else:
        yield key_path, value


def _is_buffer(module: nn.Module, target: str) -> bool:
    try:
        module.get_buffer(target)
    except AttributeError:
        return False
    return True


def _make_unknown_results(fx_node: fx.Node) -> list[None] | None:
    """Return a list of None that covers every index that a user of `fx_node` reads.

    Returns None if the length cannot be inferred: there is no index, or one is negative.
    """
    keys = (user.args[1] for user in fx_node.users if user.target is operator.getitem)
    indices = [key for key in keys if isinstance(key, int)]
    return [None] * (max(indices) + 1) if indices and min(indices) >= 0 else None
