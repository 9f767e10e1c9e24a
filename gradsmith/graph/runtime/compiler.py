"""Compiles a stage into the Python function that `module()` runs.

It computes what the stage's GraphModule does, with less overhead: constants are folded,
calls skip `torch.ops` and autograd, and dead values are overwritten or freed at once.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.graph.ir.graph import Subgraph
from gradsmith.graph.ir.layout import FULL_PRECISION_DTYPES
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.printer import GLOBALS, find_last_uses, format_arguments
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import get_at_path, substitute_arguments
from gradsmith.graph.passes.gradient_emission import EMIT
from gradsmith.graph.passes.simplify import ROW_MAJOR
from gradsmith.graph.passes.storage_reuse import StorageReuse
from gradsmith.graph.runtime import kernel_selection
from gradsmith.graph.runtime.control_flow import make_control_flow_kernel
from gradsmith.graph.tracing.options import LSTM_OP
from gradsmith.graph.tracing.tape import DETACH

#: Takes the inputs as a list, which it empties so that they can be freed early.
#: Returns the outputs, or for a stage with `EMIT` nodes a generator of their arguments.
type Executable = Callable[[list[Any]], Any]

#: The maximum element count of a folded constant.
_FOLD_LIMIT = 1 << 18
_ARITHMETIC = frozenset(
    f"aten::{name}.{overload}"
    for name in ("add", "sub", "mul", "div", "add_", "mul_")
    for overload in ("Tensor", "Scalar")
)


def compile_stage(
    stage: Subgraph, updates: Mapping[Value, Value] | None = None
) -> Executable:
    """Return a function that runs `stage`.

    `updates` maps each input that the call overwrites to its new value.
    """
    return _Compiler(stage, updates or {}).compile()


class _Compiler:
    def __init__(self, stage: Subgraph, updates: Mapping[Value, Value]) -> None:
        self.stage, self.updates = stage, updates
        self.outputs = [graph_argument.value for graph_argument in stage.outputs]
        self.scope: dict[str, Any] = dict(GLOBALS)
        self.names = {
            graph_argument.value: f"i{index}"
            for index, graph_argument in enumerate(stage.inputs)
        }
        self.constants: dict[Value, Any] = {}
        self._global_names: dict[Any, str] = {}
        self.storages = StorageReuse(stage)
        self._get_owner = self.storages.get_owner
        self.output_counts = self.storages.output_counts
        self.nodes = [node for node in stage.nodes if not self._try_fold(node)]
        self.use_counts = Counter(value for node in self.nodes for value in node.inputs)
        self.storages.record_reads(self.nodes)

    def _try_fold(self, node: Node) -> bool:
        """Evaluate `node` if all its inputs are constants. Return whether it was folded."""
        constants, op = self.constants, node.op
        for value in node.inputs:
            if value.literal is not None:
                constants[value] = value.literal
        if not all(map(constants.__contains__, node.inputs)) or not op.is_aten:
            return False
        if node.has_effect or not node.outputs:
            return False
        for value in node.outputs:
            count = math.prod(value.layout.shape) if value.layout else None
            if type(count) is not int or count > _FOLD_LIMIT:
                return False
            if (
                self._get_owner(value) in self.output_counts
                and self._get_owner(value) not in constants
            ):
                return False
        args, kwargs = substitute_arguments(node, constants)
        with (
            internals.dispatch.disable_modes(),
            internals.dispatch.disable_autocast(),
            torch.inference_mode(False),
        ):
            result = op.target(*args, **kwargs)
        constants.update(
            {value: get_at_path(result, value.path) for value in node.outputs}
        )
        return True

    def compile(self) -> Executable:
        names = self.names
        input_names = list(names.values())
        for value in self.outputs:
            if value.literal is not None:
                self.constants[value] = value.literal
        for value, constant in self.constants.items():
            if value not in names:
                names[value] = self._add_global(constant, value)
        is_generator = bool(self.nodes) and self.nodes[-1].op is EMIT
        shared_views = self._find_shared_views()
        live_values = {*shared_views.values(), *self.constants}
        live_values.update(() if is_generator else self.outputs)
        dead_values = find_last_uses(self.nodes, list(live_values))
        live_values.update(self.use_counts)
        lines = [
            "def run(inputs):",
            f"[{', '.join(input_names)}] = inputs",
            "inputs.clear()",
        ]
        lines += [
            f"del {names[argument.value]}"
            for argument in self.stage.inputs
            if argument.value not in live_values
        ]
        # The guard is thread-local state, so it must not stay active across a `yield`.
        guard = (
            f"with {self._add_global(internals.dispatch.dispatch_below_autograd)}():"
        )
        body: list[str] = []
        for index, node in enumerate(self.nodes):
            released_values = dead_values[node]
            for output_index, value in enumerate(node.outputs):
                names[value] = f"v{index}_{output_index}"
                if value not in live_values:
                    released_values.append(value)
            if node.op is EMIT:
                line = f"inputs.append([{format_arguments(node.args, {}, names)}])"
            else:
                line = (
                    f"{_format_target(node.result, names)} = {self._format_call(node)}"
                )
            if released_values:
                line += (
                    f"; del {', '.join([names[value] for value in released_values])}"
                )
            body.append(line)
            if node.op is EMIT:  # the frame must hold no reference, or autograd copies
                lines += ["\n        ".join([guard, *body]), "yield inputs.pop()"]
                body = []
        if not is_generator:
            lines.append("\n        ".join([guard, *body, "pass"]))
            # Below autograd a view does not share the version counter of its base.
            lines += [
                f"{names[view]} = {self._add_global(_recreate_view)}({names[view]}, {names[owner]})"
                for view, owner in shared_views.items()
            ]
            lines.append(f"return ({''.join([names[x] + ', ' for x in self.outputs])})")
        exec(compile("\n    ".join(lines), "<gradsmith>", "exec"), self.scope)
        run: Executable = self.scope["run"]
        return run

    def _find_shared_views(self) -> dict[Value, Value]:
        """Map each returned view that the caller can write through an alias to its owner."""
        inputs = {graph_argument.value for graph_argument in self.stage.inputs}
        visible_owners = inputs | {
            self._get_owner(graph_argument.value)
            for graph_argument in self.stage.outputs
            if graph_argument.kind == Kind.OUTPUT
        }
        return {
            graph_argument.value: owner
            for graph_argument in self.stage.outputs
            if graph_argument.kind != Kind.GRADIENT
            and (owner := self.storages.owners.get(graph_argument.value))
            in visible_owners
            and (owner in inputs or self.output_counts[owner] > 1)
        }

    def _add_global(self, item: Any, key: Any = None) -> str:
        key = item if key is None else key
        if key not in self._global_names:
            self._global_names[key] = f"g{len(self._global_names)}"
            self.scope[self._global_names[key]] = item
        return self._global_names[key]

    def _format_call(self, node: Node) -> str:
        op, args, kwargs = node.op, list(node.args), node.kwargs
        if op is DETACH or op is ROW_MAJOR:
            return self.names[args[0]]
        kernel = self._select_special_kernel(node)
        operand_index = self.storages.find_overwritable_operand(node)
        if kernel is None and operand_index is not None:
            kernel = kernel_selection.get_inplace_kernel(op)
            args = args[::-1] if operand_index else args
        if op.name in _ARITHMETIC:
            if type(args[0]) is not Value or args[0].layout is None or len(args) > 2:
                kernel = internals.dispatch.unwrap_operator(op.target)
                args = list(node.args)
            elif scalar := self._make_scalar_tensor(node):
                args[1] = scalar
        function = self._add_global(kernel or kernel_selection.get_kernel(op))
        return f"{function}({format_arguments(args, kwargs, self.names)})"

    def _select_special_kernel(self, node: Node) -> kernel_selection.Kernel | None:
        name, args = node.op.name, node.args
        if node.op.bodies:
            return make_control_flow_kernel(node.op, compile_stage)
        if name == LSTM_OP:
            workspace = node.result[3]
            if self.use_counts[workspace] or self.output_counts[workspace]:
                return kernel_selection.run_lstm_with_workspace
        if name == "aten::_native_batch_norm_legit_functional":
            pairs = zip(args[3:5], node.result[3:], strict=True)
            if all(
                self.updates.get(old) is new
                and self.use_counts[old] == 1
                and old not in self.output_counts
                for old, new in pairs
            ):
                return kernel_selection.run_inplace_batch_norm
        return kernel_selection.select_fast_kernel(node)

    def _make_scalar_tensor(self, node: Node) -> Value | None:
        """Return a constant tensor for the scalar operand, which PyTorch would wrap per call."""
        x, number = node.args
        dtype, device = x.layout.dtype, x.layout.device
        if type(number) not in (int, float) or dtype not in FULL_PRECISION_DTYPES:
            return None
        if device.type != "cpu" or not abs(number) < 1 << 24:
            return None
        value = Value(None)
        key = dtype, repr(number)
        if key not in self._global_names:
            with internals.dispatch.disable_modes(), torch.inference_mode(False):
                self._add_global(torch.tensor(number, dtype=dtype, device=device), key)
        self.names[value] = self._global_names[key]
        return value


def _recreate_view(view: Tensor, base: Tensor) -> Tensor:
    if view.dtype != base.dtype or view.is_conj() or view.is_neg():
        return view
    return base.as_strided(view.shape, view.stride(), view.storage_offset())


def _format_target(result: Any, names: dict[Value, str]) -> str:
    if isinstance(result, (list, tuple)):
        return f"[{', '.join(_format_target(element, names) for element in result)}]"
    return names[result] if isinstance(result, Value) else "_"
