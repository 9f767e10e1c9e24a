"""Lifts the tensors that a model reads to graph inputs, and substitutes traced tensors."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradsmith import internals
from gradsmith.graph.ir.graph import GraphArgument
from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.pytree import join_path
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import map_leaves
from gradsmith.graph.python_state.accessors import (
    ABSENT,
    Contents,
    Location,
    format_location,
)
from gradsmith.graph.python_state.snapshot import StateSnapshot
from gradsmith.graph.python_state.templates import get_user_attributes
from gradsmith.graph.tracing.traced_tensor import TracedTensor
from gradsmith.graph.tracing.tracer import Tracer

#: A dict, and the key under which it holds a tensor.
type StateSlot = tuple[dict[str, Any], str]


@dataclass
class LiftedInput:
    """One input of the graph, with its real and its traced tensor."""

    graph_argument: GraphArgument
    real: Any
    traced: Any
    #: Other names of the same tensor.
    names: list[str] = field(default_factory=list)
    state_slots: list[StateSlot] = field(default_factory=list)
    #: Whether it is the same tensor as another input, whose traced tensor the model gets.
    is_duplicate: bool = False

    def __post_init__(self) -> None:
        self._alias = getattr(self.traced, "alias", None)
        self._final_tensor = self.traced

    def is_written(self) -> bool:
        alias = self._alias
        return alias is not None and (
            alias.version > 0 or self.traced.alias is not alias
        )

    def get_final_tensor(self) -> Any:
        """Return what the model assigned to this tensor's slots, or else `traced`."""
        return self._final_tensor

    def restore_state_slots(self) -> None:
        """Restore the real tensor in each slot, and record what the model assigned there."""
        for table, key in self.state_slots:
            current = table.get(key)
            if current is self.traced or current is self.real:
                continue
            if isinstance(current, Tensor) and not isinstance(current, TracedTensor):
                # `functional_call` had swapped `real` into the module, and has restored the slot.
                self.state_slots = []
                return
            self._final_tensor = current
        for table, key in self.state_slots:
            table[key] = self.real


class TensorRecord:
    """The metadata of a tensor before the call, which guards compare against."""

    def __init__(self, tensor: Tensor, name: str) -> None:
        self.tensor: Any = tensor
        self.name, self.identity, self.kind = name, id(tensor), type(tensor)
        self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
        self.attributes = get_user_attributes(tensor)
        #: Set if the tensor is not an input of the graph, whose layout is checked anyway.
        self.layout: tuple[Any, ...] | None = None
        #: Whether the trace holds for this very tensor only.
        self.is_pinned = False
        #: Set if the trace holds the tensor's value as a literal.
        self.value: complex | None = None

    @staticmethod
    def read_layout(tensor: Tensor) -> tuple[Any, ...]:
        is_dense = not (tensor.is_nested or nn.parameter.is_lazy(tensor))
        return tensor.shape if is_dense else None, tensor.dtype, tensor.device


class TensorState:
    def __init__(
        self, tracer: Tracer, device: torch.device, wrt_keys: Collection[int | str]
    ) -> None:
        """`wrt_keys` holds the ids and names of tensors that must get a gradient."""
        self.tracer = tracer
        #: The device that meta tensors represent.
        self.device = device
        self.wrt_keys = wrt_keys
        self.sources: list[LiftedInput] = []
        self.paths: dict[nn.Module, str] = {}
        self.roots: dict[str, nn.Module] = {}
        #: Returns the names of the model's globals and closure variables, by id.
        self.get_variable_names: Callable[[], dict[int, str]] = dict
        self._sources_by_id: dict[int, LiftedInput] = {}
        self.snapshot = StateSnapshot(tracer.raise_unsupported)
        self.snapshot.on_tensor = self._record_state_tensor
        #: The tensors that are reachable from the state or were lifted, by id.
        self.records: dict[int, TensorRecord] = {}
        #: Whether unregistered 0-D tensors become literals, whose values are guarded.
        self.specializes_scalars = False
        self.literals: dict[int, TracedTensor] = {}
        #: Each tensor whose attributes the program may change, and their initial values.
        self._initial_attributes: list[tuple[Tensor, Contents]] = []

    def record_tensor(self, tensor: Tensor, name: str) -> TensorRecord:
        record = TensorRecord(tensor, name)
        for attribute, value in record.attributes.items():
            self.snapshot.visit(value, join_path(name, attribute))
        if record.kind not in (Tensor, nn.Parameter):
            self.snapshot.visit(record.kind, name)
        if record.is_leaf and record.requires_grad or tensor.retains_grad:
            self.snapshot.watch_gradient(tensor, name)
        return record

    def _record_state_tensor(self, tensor: Tensor, location: Location) -> None:
        if id(tensor) not in self.records:
            record = self.record_tensor(tensor, format_location(location))
            self.records[id(tensor)] = record
            self._initial_attributes.append((tensor, record.attributes))

    def get_layout(self, tensor: Tensor, name: str) -> Layout:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            self.tracer.raise_unsupported(f"`{name}` is not a plain dense tensor")
        if tensor.is_cuda and not torch.backends.cuda.is_built():
            # Autograd would abort the process on such a fake tensor.
            self.tracer.raise_unsupported(
                f"`{name}` is on CUDA, but PyTorch is built without it"
            )
        layout = Layout.from_tensor(tensor)
        if type(tensor) not in (Tensor, nn.Parameter):  # a fake may have symbolic sizes
            layout = Layout(
                *map_leaves(torch.SymInt, internals.fake_tensors.get_size_hint, layout)
            )
        return layout._replace(device=self.device) if tensor.is_meta else layout

    def add(
        self, kind: Kind, name: str, real: Tensor, layout: Layout | None = None
    ) -> LiftedInput:
        layout = layout or self.get_layout(real, name)
        any_strides = (
            not real.is_contiguous()
            and self.get_layout(real, name).has_internal_overlap()
        )
        value = Value(layout.contiguous() if any_strides else layout)
        is_in_wrt = id(real) in self.wrt_keys or name in self.wrt_keys
        value.active = real.requires_grad or (is_in_wrt and layout.is_differentiable)
        if real.grad_fn is None:
            traced = self.tracer.wrap_value(value, value.active)
        else:
            traced = self.tracer.wrap_attached(value)
        if isinstance(real, nn.Parameter):
            internals.tensors.mark_as_parameter(traced)
        self.tracer.register_source(traced, real, name)
        self._copy_attributes(real, traced)
        source = LiftedInput(
            GraphArgument(kind, name, value, any_strides), real, traced, [name]
        )
        self.sources.append(source)
        return source

    def _copy_attributes(self, real: Tensor, traced: Tensor) -> None:
        attributes = get_user_attributes(real)
        vars(traced).update(attributes)
        self._initial_attributes.append((traced, attributes))

    def deduplicate_input(self, source: LiftedInput) -> Any:
        """Return the traced tensor that all inputs identical to `source.real` share."""
        first = self._sources_by_id.setdefault(id(source.real), source)
        if first is source:
            self.snapshot.set_substitute(source.real, source.traced)
        elif (first.graph_argument.target in self.wrt_keys) == (
            source.graph_argument.target in self.wrt_keys
        ):
            source.is_duplicate = True
            return first.traced
        return source.traced

    def lift(self, real: Tensor) -> TracedTensor:
        """Return the traced tensor of `real`, which is neither an argument nor registered."""
        source = self._sources_by_id.get(id(real))
        if (
            source is None
            and self.specializes_scalars
            and not (real.ndim or real.requires_grad)
        ):
            return self._lift_as_literal(real)
        if source is None:
            kind = Kind.PARAMETER if real.requires_grad else Kind.CONSTANT
            name = next(self._find_attribute_paths(real), None)
            name = name or self.get_variable_names().get(id(real))
            with self.tracer:
                source = self.add(kind, name or f"{kind}{len(self.sources)}", real)
            self._record_state_tensor(real, source.names[0])
            self._sources_by_id[id(real)] = source
        traced: TracedTensor = source.traced
        return traced

    def _lift_as_literal(self, real: Tensor) -> TracedTensor:
        if id(real) not in self.literals:
            with internals.dispatch.bypass_modes():
                self._record_state_tensor(real, "a scalar tensor")
                self.records[id(real)].value = real.item()
                self.literals[id(real)] = self.tracer.wrap_constant(real.clone())
        return self.literals[id(real)]

    def _find_attribute_paths(self, real: Tensor) -> Iterator[str]:
        for module, path in self.paths.items():
            for key, value in vars(module).items():
                if value is real:
                    yield join_path(path, key)

    def lift_module(self, module: nn.Module, path: str) -> None:
        """Replace the parameters and buffers of `module` and its descendants with traced ones."""
        if module in self.paths:
            return
        name = path or type(module).__name__
        if isinstance(module, torch.jit.ScriptModule):
            self.tracer.raise_unsupported(
                f"`{name}` is TorchScript; pass the module it came from"
            )
        if internals.modules.has_backward_hooks(module):
            self.tracer.raise_unsupported(
                f"`{name}` has a backward hook, which a graph cannot run"
            )
        self.paths[module] = path
        prefix = f"{path}." if path else ""
        tables = internals.modules.get_tensor_tables(module)
        for kind, table in zip((Kind.PARAMETER, Kind.BUFFER), tables, strict=True):
            for key, real in table.items():
                if real is not None and not isinstance(real, TracedTensor):
                    table[key] = self._lift_registered_tensor(
                        kind, prefix + key, real, (table, key)
                    )
        for key, child in internals.modules.get_children(module).items():
            if child is not None:
                self.lift_module(child, prefix + key)

    def _lift_registered_tensor(
        self, kind: Kind, name: str, real: Tensor, slot: StateSlot
    ) -> Any:
        if nn.parameter.is_lazy(real):
            self.tracer.raise_unsupported(
                f"`{name}` is lazy; call the model once first"
            )
        source = self._sources_by_id.get(id(real))
        if source is None:
            source = self._sources_by_id[id(real)] = self.add(kind, name, real)
        else:
            source.names.append(name)
        source.state_slots.append(slot)
        self._record_state_tensor(real, name)
        return source.traced

    def restore_tensors(self) -> list[tuple[Tensor, Contents]]:
        """Restore the real tensors. Undo and return the writes to their attributes."""
        for source in self.sources:
            source.restore_state_slots()
        writes = []
        for tensor, before in self._initial_attributes:
            after = get_user_attributes(tensor)
            updates = {
                name: after.get(name, ABSENT)
                for name in before | after
                if before.get(name, ABSENT) is not after.get(name, ABSENT)
            }
            if updates:
                writes.append((tensor, updates))
                for name in updates:
                    vars(tensor).pop(name, None)
                vars(tensor).update(before)
        for identity, literal in self.literals.items():
            if literal.alias.version:  # such as the step count of an optimizer
                writes.append((self.records[identity].tensor, {"data": literal}))
        gradients = self.tracer.assigned_grads
        for source in self.sources:
            if id(source.traced) in gradients:
                writes.append((source.traced, {"grad": gradients[id(source.traced)]}))
        return writes
