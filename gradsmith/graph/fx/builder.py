"""Converts the subgraphs of a partition to FX GraphModules, and prints their code."""

import operator
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, Literal

from torch import fx

from gradsmith import internals
from gradsmith.graph.fx.control_flow import attach_bodies
from gradsmith.graph.fx.node_meta import LazyNodeMeta
from gradsmith.graph.ir.control_flow import Body
from gradsmith.graph.ir.graph import GraphArgument, Subgraph
from gradsmith.graph.ir.node import Node, NodeProvenance, Value
from gradsmith.graph.ir.printer import (
    GLOBALS,
    Namespace,
    find_last_uses,
    format_arguments,
    format_function_name,
)
from gradsmith.graph.ir.signature import Kind, NodeInfo, Signature, Slot
from gradsmith.graph.ir.traversal import substitute_arguments
from gradsmith.graph.passes.body_simplification import simplify_body
from gradsmith.graph.passes.partition import Partition
from gradsmith.graph.shapes import inference

type Phase = Literal["forward", "backward"]
_STATE_KINDS = Kind.PARAMETER, Kind.BUFFER, Kind.SAVED


class FxBuilder:
    """Builds the forward, backward and joint graphs. A value has one name in all three."""

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        forward, backward = partition.forward, partition.backward
        self._saved = set(partition.saved.values())
        self._tangents = backward.inputs[len(partition.saved) :]
        self.names: dict[Node | Value, str] = {}
        namespace = Namespace()
        for argument in forward.inputs:
            self.names[argument.value] = namespace.create_sanitized_name(
                str(argument.target)
            )
        for argument in self._tangents:
            self.names[argument.value] = namespace.create_sanitized_name(
                f"tangent_{argument.target}"
            )
        self._name_nodes(
            namespace,
            forward.nodes + backward.nodes,
            forward.outputs + backward.outputs,
        )
        self._get_fake_value = cache(self._make_fake_value)

    def _name_nodes(
        self, namespace: Namespace, nodes: list[Node], outputs: list[GraphArgument]
    ) -> None:
        used_values = {value for node in nodes for value in node.inputs}
        used_values.update(argument.value for argument in outputs)
        for node in nodes:
            name = self.names[node] = namespace.create_name(
                node.op.short_name.lstrip("_")
            )
            if type(node.result) is Value:
                self.names[node.result] = name
            else:
                for value in filter(used_values.__contains__, node.outputs):
                    self.names[value] = namespace.create_name("getitem")

    def build_signature(self) -> Signature:
        forward, backward = self.partition.forward, self.partition.backward
        residuals = [
            argument for argument in forward.outputs if argument.kind == Kind.SAVED
        ]
        argument_lists = (
            forward.inputs,
            forward.outputs,
            residuals + self._tangents,
            backward.outputs,
        )
        return Signature(
            *[tuple(map(self._make_slot, arguments)) for arguments in argument_lists]
        )

    def _make_slot(self, argument: GraphArgument) -> Slot:
        return Slot(argument.kind, self.names[argument.value], argument.target)

    def build_forward(self) -> fx.GraphModule:
        return self._build_module(
            "Forward", self.partition.forward, self.partition.forward.nodes
        )

    def build_backward(self) -> fx.GraphModule:
        return self._build_module(
            "Backward", self.partition.backward, [], self.partition.saved
        )

    def build_joint(self) -> fx.GraphModule:
        forward, backward = self.partition.forward, self.partition.backward
        results = [
            argument for argument in forward.outputs if argument.kind != Kind.SAVED
        ]
        inputs, nodes = forward.inputs + self._tangents, forward.nodes + backward.nodes
        subgraph = Subgraph(inputs, nodes, results + backward.outputs)
        return self._build_module("Joint", subgraph, forward.nodes)

    def _build_module(
        self,
        class_name: str,
        subgraph: Subgraph,
        forward_nodes: Sequence[Node],
        aliases: dict[Value, Value] | None = None,
    ) -> fx.GraphModule:
        """Return `subgraph` as a GraphModule. Its nodes start with `forward_nodes`.

        Each key of `aliases` takes the name of the value that it maps to.
        """
        names, graph = self.names, fx.Graph()
        if aliases:
            names = names | {alias: names[value] for alias, value in aliases.items()}
        fx_nodes: dict[Value, Any] = {}
        for argument in subgraph.inputs:
            value, name = argument.value, names[argument.value]
            meta = self._make_meta(value, self._make_input_info(argument))
            fx_nodes[value] = internals.fx_graphs.append_node(
                graph, name, "placeholder", name, (), {}, meta
            )
        parameters = ", ".join(
            ["self", *[names[argument.value] for argument in subgraph.inputs]]
        )
        lines = ["\n\n", f"def forward({parameters}):"]
        outputs = [argument.value for argument in subgraph.outputs]
        # The caller holds the inputs, so clearing their variables would free nothing.
        last_uses = find_last_uses(subgraph.nodes, [*fx_nodes, *outputs])
        # Consecutive nodes of one operator call, or of one gradient, share a provenance.
        provenance, backward_start = None, len(forward_nodes)
        for node_index, node in enumerate(subgraph.nodes):
            name, result = names[node], node.result
            if node.provenance is not provenance or node_index == backward_start:
                provenance = node.provenance
                phase: Phase = "forward" if node_index < backward_start else "backward"
                info = self._make_node_info(phase, provenance)
            args, kwargs = substitute_arguments(node, fx_nodes)
            meta = self._make_meta(result, info)
            call = internals.fx_graphs.append_node(
                graph, name, "call_function", node.op.target, tuple(args), kwargs, meta
            )
            argument_source = format_arguments(node.args, node.kwargs, names)
            line = f"    {name} = {format_function_name(node.op)}({argument_source})"
            if dead_values := last_uses[node]:
                line += (
                    f";  {' = '.join([names[value] for value in dead_values])} = None"
                )
            lines.append(line)
            if type(result) is Value:
                fx_nodes[result] = call
            elif used_outputs := [value for value in node.outputs if value in names]:
                for value in used_outputs:
                    fx_nodes[value] = self._add_getitems(call, value, info, lines)
                lines[-1] += f";  {name} = None"
        output_nodes = tuple([fx_nodes[value] for value in outputs])
        output_meta = self._make_meta(
            tuple(outputs),
            NodeInfo("forward" if class_name == "Forward" else "backward"),
        )
        internals.fx_graphs.append_node(
            graph, "output", "output", "output", (output_nodes,), {}, output_meta
        )
        lines.append(
            f"    return ({''.join([names[value] + ', ' for value in outputs]).rstrip()})\n"
        )
        module = internals.fx_graphs.create_graph_module(
            graph, "\n".join(lines), dict(GLOBALS), class_name
        )
        if self.partition.program.tape.annotations.has_control_flow:
            self._add_bodies(module, subgraph.nodes)
        return module

    def _add_bodies(self, module: fx.GraphModule, nodes: Sequence[Node]) -> None:
        """Add a submodule to `module` for each body that one of its `nodes` calls."""
        calls = {call.name: call for call in module.graph.nodes}
        for node in nodes:
            if node.op.bodies:
                call = calls[self.names[node]]
                bodies = [self._build_body(body, call) for body in node.op.bodies]
                attach_bodies(module, call, node.op, bodies)
        module.recompile()

    def _build_body(self, body: Body, call: fx.Node) -> fx.GraphModule:
        """Return the module of `body`, with inputs named after the operands of `call`."""
        subgraph, namespace = simplify_body(body), Namespace()
        operands = call.args[len(call.args) - len(body.inputs) :]
        for value, operand in zip(body.inputs, operands, strict=True):
            self.names[value] = namespace.create_sanitized_name(str(operand))
        self._name_nodes(namespace, subgraph.nodes, subgraph.outputs)
        if call.meta["gradsmith"].phase == "forward":
            return self._build_module("Forward", subgraph, subgraph.nodes)
        return self._build_module("Backward", subgraph, [])

    def _add_getitems(
        self, call: fx.Node, value: Value, info: NodeInfo, lines: list[str]
    ) -> fx.Node:
        """Add the `getitem` nodes that extract `value` from `call`, and return the last."""
        assert value.node is not None
        result = value.node.result
        for depth, index in enumerate(value.path, 1):
            result = result[index]
            is_last = depth == len(value.path)
            name = self.names[value] + ("" if is_last else "_list")
            meta = self._make_meta(result, info)
            lines.append(f"    {name} = {call.name}[{index}]")
            call = internals.fx_graphs.append_node(
                call.graph,
                name,
                "call_function",
                operator.getitem,
                (call, index),
                {},
                meta,
            )
        return call

    def _make_input_info(self, argument: GraphArgument) -> NodeInfo:
        kind, target, value, _ = argument
        phase: Phase = "backward" if kind == Kind.TANGENT else "forward"
        is_saved = kind == Kind.SAVED or value in self._saved
        if value.node is not None:
            return self._make_node_info(phase, value.node.provenance, is_saved)
        # A parameter or a buffer belongs to its module.
        module = (
            str(target).rpartition(".")[0] if target and kind in _STATE_KINDS else ""
        )
        return NodeInfo(phase, module, saved=is_saved)

    def _make_node_info(
        self, phase: Phase, provenance: NodeProvenance, is_saved: bool = False
    ) -> NodeInfo:
        module, source, forward, rule, fallback, _, _ = provenance
        name = None
        if forward is not None and phase == "backward":
            forward = self.partition.simplifier[forward]
            name = self.names.get(forward.node or forward)
        return NodeInfo(phase, module, source, name, rule, fallback, is_saved)

    def _make_meta(self, result: Any, info: NodeInfo) -> LazyNodeMeta:
        """Return the `meta` of the node of `result`, and mark `info` if that is saved."""
        if not info.saved and type(result) is Value and result in self._saved:
            info = NodeInfo(*info[:-1], True)
        meta = LazyNodeMeta(gradsmith=info)
        meta.make_fake, meta.result = self._get_fake_value, result
        return meta

    @cached_property
    def _fake_mode(self) -> Any:
        sizes = (
            self.partition.simplifier.tape.sizes or self.partition.derivative.tape.sizes
        )
        return sizes.mode if sizes else internals.fake_tensors.make_fake_mode()

    def _make_fake_value(self, value: Value) -> Any:
        with internals.dispatch.disable_modes():
            return inference.make_fake_value(self._fake_mode, value)
