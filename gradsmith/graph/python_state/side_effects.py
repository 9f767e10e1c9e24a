"""Finds a trace's writes to Python state, undoes them, and replays them on each call."""

import copy
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from gradsmith import internals
from gradsmith.graph.ir.pytree import is_same_constant
from gradsmith.graph.python_state.accessors import (
    ABSENT,
    AttributeAccessor,
    Contents,
    GlobalsAccessor,
    NamespaceAccessor,
    PropertyAccessor,
    SequenceAccessor,
    SetAccessor,
    StateAccessor,
)
from gradsmith.graph.python_state.snapshot import StateSnapshot
from gradsmith.graph.python_state.templates import ObjectTemplate
from gradsmith.graph.tracing.traced_tensor import TracedTensor


class StateWriteMode(Enum):
    UPDATE = auto()
    APPEND = auto()
    REPLACE = auto()


class StateWrite(NamedTuple):
    accessor: StateAccessor
    mode: StateWriteMode
    contents: Contents

    def apply(self, contents: Contents) -> None:
        """`contents` is `self.contents` with one call's tensors."""
        if self.mode is StateWriteMode.UPDATE:
            self.accessor.write(contents)
        elif self.mode is StateWriteMode.APPEND:
            self.accessor.target.extend(contents.values())
        else:
            self.accessor.replace(contents)


def undo_writes(snapshot: StateSnapshot) -> list[StateWrite]:
    """Restore the state in `snapshot`, and return the writes that redo the changes."""
    snapshot.remove_substitutes()
    snapshot.track_filled_dicts(is_initial=False)
    writes = []
    for accessor in snapshot.accessors:
        if not accessor.is_modified():
            continue
        before, after = accessor.before, accessor.read()
        # A module first reached inside `functional_call` held traced tensors only until then.
        for key, value in before.items():
            if isinstance(value, TracedTensor) and _is_real_tensor(after.get(key)):
                before[key] = after[key]
        write = _find_write(snapshot, accessor, after)
        if write.mode is not StateWriteMode.UPDATE:
            accessor.replace(before)
        else:
            accessor.write({key: before.get(key, ABSENT) for key in write.contents})
        if isinstance(accessor, NamespaceAccessor):
            for name in internals.modules.WEIGHT_LISTS:
                write.contents.pop(name, None)
        if write.contents or write.mode is StateWriteMode.REPLACE:
            writes.append(write)
    return writes


def _is_real_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, TracedTensor)


def _find_write(
    snapshot: StateSnapshot, accessor: StateAccessor, after: Contents
) -> StateWrite:
    before = accessor.before
    if isinstance(accessor, SequenceAccessor):
        is_bounded = isinstance(accessor.target, deque) and accessor.target.maxlen
        has_prefix = all(map(is_, before.values(), after.values(), strict=False))
        if has_prefix and len(after) > len(before) and not is_bounded:
            suffix = {index: after[index] for index in range(len(before), len(after))}
            return StateWrite(accessor, StateWriteMode.APPEND, suffix)
        return StateWrite(accessor, StateWriteMode.REPLACE, after)
    if isinstance(accessor, SetAccessor):
        return StateWrite(accessor, StateWriteMode.REPLACE, after)
    is_ordered = not isinstance(accessor, NamespaceAccessor)
    if is_ordered and not all(map(is_same_constant, before, after, strict=False)):
        return StateWrite(accessor, StateWriteMode.REPLACE, after)
    # A getter may return a new object each time, so its results are compared by value.
    is_same = is_same_constant if isinstance(accessor, PropertyAccessor) else is_
    updates = {
        key: after.get(key, ABSENT)
        for key in _iterate_writable_keys(snapshot, accessor, after)
        if not is_same(before.get(key, ABSENT), after.get(key, ABSENT))
    }
    return StateWrite(accessor, StateWriteMode.UPDATE, updates)


def _iterate_writable_keys(
    snapshot: StateSnapshot, accessor: StateAccessor, after: Contents
) -> Iterator[Any]:
    """Other threads, imports and `warnings` change globals that the model does not name."""
    for key, value in (accessor.before | after).items():
        if (
            not isinstance(accessor, GlobalsAccessor)
            or key in accessor.used_names
            or not isinstance(value, ModuleType)
            and (
                accessor.is_read
                or accessor.owner is not None
                and (key in snapshot.stored_names or key in snapshot.loaded_names)
            )
        ):
            yield key


class SideEffects:
    """What a call does in Python: it constructs its result and writes to the state."""

    def __init__(
        self,
        snapshot: StateSnapshot,
        result: Any,
        writes: list[StateWrite],
        tensor_writes: list[tuple[Tensor, Contents]],
        inputs: list[Any],
        containers: list[Any],
        callbacks: list[Any],
    ) -> None:
        """`inputs` and `containers` are the traced tensors and containers that the model got."""
        self.writes = writes
        input_indices = {id(traced): index for index, traced in enumerate(inputs)}
        container_indices = {
            id(container): index for index, container in enumerate(containers)
        }
        root = result
        self._has_writes = bool(writes or tensor_writes)
        if self._has_writes:
            root = result, [write.contents for write in writes], tensor_writes
        self.template = ObjectTemplate(
            root, snapshot.objects, input_indices | container_indices, callbacks
        )
        used_ids = self.template.used_bound_ids
        self._inputs = {
            key: input_indices[key] for key in used_ids & input_indices.keys()
        }
        self._containers = {
            key: container_indices[key] for key in used_ids & container_indices.keys()
        }
        #: For each write, the index of the argument container that it modifies.
        self._write_targets = [
            container_indices.get(id(get_modified_object(write.accessor)))
            for write in writes
        ]
        self.uses_argument_containers = bool(self._containers) or any(
            index is not None for index in self._write_targets
        )
        self._iterators = snapshot.iterators
        self._output_ids: list[int] = []
        # Ids are unique only among live objects.
        self._referenced_objects = [inputs, containers]

    def extend_outputs(self, outputs: list[Any]) -> list[Any]:
        """Return `outputs` followed by the other traced tensors that a call must compute."""
        output_ids = set(map(id, outputs))
        extended = outputs + [
            x for x in self.template.traced_values if id(x) not in output_ids
        ]
        # A real tensor among the outputs is returned as it is.
        shared_objects = self.template.shared_objects
        self._output_ids = [0 if id(x) in shared_objects else id(x) for x in extended]
        self._referenced_objects.append(extended)
        return extended

    def replay(
        self, inputs: list[Any], outputs: list[Any], containers: list[Any]
    ) -> Any:
        """Apply the writes with one call's tensors, and return its result."""
        bindings = dict(zip(self._output_ids, outputs, strict=True))
        for identity, index in self._inputs.items():
            bindings[identity] = inputs[index]
        for identity, index in self._containers.items():
            bindings[identity] = containers[index]
        for iterator in self._iterators:
            iterator.advance_original()
        if not self._has_writes:
            return self.template.instantiate(bindings)
        result, all_contents, tensor_writes = self.template.instantiate(bindings)
        for write, contents, container_index in zip(
            self.writes, all_contents, self._write_targets, strict=True
        ):
            if container_index is not None:
                write = _redirect_write(write, containers[container_index])
            write.apply(contents)
        for tensor, attributes in tensor_writes:
            AttributeAccessor(tensor, "", ()).write(attributes)
        return result


def get_modified_object(accessor: StateAccessor) -> Any:
    return (
        accessor.owner if isinstance(accessor, NamespaceAccessor) else accessor.target
    )


def _redirect_write(write: StateWrite, container: Any) -> StateWrite:
    accessor = copy.copy(write.accessor)
    is_instance_dict = type(accessor) is NamespaceAccessor
    accessor.target = vars(container) if is_instance_dict else container
    return write._replace(accessor=accessor)
