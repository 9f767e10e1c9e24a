"""Converts writes to tensors that share storage into functional nodes.

Each traced tensor has an Alias. A write scatters the new value through the chain of
views into the tensor that owns the storage. Other views replay their own chain when
they are next read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.layout import invert_permutation
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.operators import Operator, aten
from gradsmith.graph.tracing.tape import DETACH, Tape

LAZY_VIEWS = ("_conj", "_neg_view")
_RESHAPES = ("view", "squeeze", "unsqueeze", "alias", "expand", "_reshape_alias")


class View(NamedTuple):
    """The operator call that derives a view from its parent."""

    op: Operator
    args: Sequence[Any]
    kwargs: dict[str, Any]
    differentiable: bool
    #: The index among the results of a multi-output view, such as `split`.
    output_index: int | None = None

    def apply(self, tape: Tape, parent: Value) -> Any:
        """Record this view of `parent`, and return the operator's result."""
        if self.op.short_name == "detach":
            return tape.detach(parent)
        if not self.differentiable:
            parent = tape.detach(parent)
        node = tape.record(self.op, (parent, *self.args), self.kwargs)
        tape.activate(node)
        if self.op.short_name in LAZY_VIEWS:
            # A Layout has no conjugate or negative bit, so resolve it at once.
            return tape.call(aten.clone.default, node.result)
        return node.result


class Alias:
    """The mutable state of one traced tensor: its current value and its view chain."""

    __slots__ = (
        "value",
        "parent",
        "view",
        "owner",
        "version",
        "version_counter",
        "history",
        "write_counters",
        "has_rebound_views",
    )

    #: Owner only: each value that a tensor of this storage has had, with the version.
    history: list[tuple[Alias, Value, int]]
    #: Owner only: the `version_counter` through which each write was made.
    write_counters: list[object]
    #: Owner only: assigning `.data` left a view and its base with different storage.
    has_rebound_views: bool

    def __init__(
        self, value: Value, parent: Alias | None = None, view: View | None = None
    ) -> None:
        self.value = value
        self.parent = parent
        self.view = view
        #: None for the owner of the storage, whose `version` counts all writes.
        self.owner: Alias | None = None
        self.version = 0
        #: Identifies autograd's version counter. None is the counter of the owner.
        self.version_counter: object = None
        if parent is None:
            self.history, self.write_counters = [], []
            self.has_rebound_views = False
        else:
            self.owner = owner = parent.owner or parent
            self.version, self.version_counter = owner.version, parent.version_counter
            owner.history.append((self, value, owner.version))

    def share_storage(self, value: Value) -> Alias:
        """Return an alias of the same elements, with the gradient history of `value`."""
        return Alias(value, self, View(DETACH, (), {}, False))

    def is_view_or_base(self) -> bool:
        """Return whether autograd links this tensor to a base, or a view to this tensor."""
        return any(
            alias.view is not None
            and alias.view.op is not DETACH
            and self in (alias, alias.parent)
            for alias, _, _ in (self.owner or self).history
        )

    def is_no_grad_view(self) -> bool:
        """Return whether any view in the chain was created with grad mode disabled."""
        alias = self
        while alias.parent and alias.view and alias.view.op is not DETACH:
            if not alias.view.differentiable:
                return True
            alias = alias.parent
        return False

    def set_value(self, value: Value) -> None:
        """Replace the value with one that has equal contents and another gradient history."""
        owner = self.owner or self
        owner.history += [(self, entry, owner.version) for entry in (self.value, value)]
        self.value = value

    def replay(self, tape: Tape, parent: Value) -> Value:
        """Record this view of `parent`, another value of the parent tensor."""
        assert self.view is not None
        result = self.view.apply(tape, parent)
        value: Value = (
            result if self.view.output_index is None else result[self.view.output_index]
        )
        return value

    def read(self, tape: Tape) -> Value:
        """Return the current value, replaying the view if the storage was written since."""
        owner = self.owner
        if owner is not None and owner.version != self.version:
            assert self.parent is not None and self.view is not None
            value = self.replay(tape, self.parent.read(tape))
            first_value = tape.annotations.get_first_value(self.value)
            # Autograd rebuilds the node of a view only if its version counter changed.
            keeps_node = (
                first_value in tape.annotations.observed
                and self.version_counter not in owner.write_counters[self.version :]
            )
            if (
                keeps_node
                or self.view.op is DETACH
                or first_value in tape.annotations.leaves
            ):
                value = tape.attach_history(self.value, value)
            self.value, self.version = value, owner.version
            owner.history.append((self, value, owner.version))
        return self.value

    def bypass_view_nodes(self, tape: Tape) -> None:
        """Replay the view chain, so that the gradient of a write skips the views' hooks.

        Eager sends that gradient directly to the base.
        """
        if self.parent and self.view and self.view.differentiable:
            self.parent.bypass_view_nodes(tape)
            self.read(tape)
            self.set_value(self.replay(tape, self.parent.read(tape)))

    def write(self, tape: Tape, new_value: Value, is_differentiable: bool) -> None:
        """Overwrite the elements with `new_value`.

        Unless `is_differentiable`, the tensor keeps its previous gradient history.
        """
        owner = self.owner or self
        if owner.has_rebound_views and is_differentiable and new_value.active:
            raise UnsupportedError(
                f"{tape.provenance}: cannot capture a write after `.data` of a view or "
                "of its base was assigned, since autograd still links the two. Write "
                "to a clone."
            )
        owner.history.append((owner, owner.value, owner.version))
        self._propagate_write(tape, new_value, is_differentiable)
        owner.write_counters.append(self.version_counter)
        if is_differentiable:  # an in-place operator may save its result
            owner.history.append((self, new_value, owner.version))

    def _propagate_write(
        self, tape: Tape, new_value: Value, is_differentiable: bool
    ) -> None:
        old_value, parent, view = self.read(tape), self.parent, self.view
        if parent is None or view is None or view.op.short_name == "detach":
            # An owner or a detached tensor has its own gradient history.
            new_value = (
                tape.match_layout(new_value, old_value) if parent is None else new_value
            )
            self.value = (
                new_value
                if is_differentiable
                else tape.attach_history(old_value, new_value)
            )
            if parent is None:
                self.version += 1
            else:
                parent._propagate_write(tape, tape.detach(new_value), False)
            return
        if view.op.short_name in ("as_strided", "unfold"):
            # These address the storage directly, so intermediate views do not matter.
            while parent.parent and parent.view and parent.view.differentiable:
                parent = parent.parent
            shape, stride, _, _, offset = old_value.layout
            new_parent = tape.call(
                aten.as_strided_scatter.default,
                *(parent.read(tape), new_value, list(shape), list(stride), offset),
            )
        else:
            new_parent = _scatter_into_parent(tape, view, parent.read(tape), new_value)
        parent._propagate_write(tape, new_parent, is_differentiable)


def _scatter_into_parent(tape: Tape, view: View, parent: Value, update: Value) -> Any:
    """Return `parent` with the elements that `view` selects replaced by `update`."""
    name, shape = view.op.short_name, list(parent.layout.shape)
    view_arguments = view.op.bind((parent, *view.args), view.kwargs)[1:]
    if name in _RESHAPES and view.op.name != "aten::view.dtype":
        if not update.layout.is_row_major():
            row_major = torch.contiguous_format
            update = tape.call(aten.clone.default, update, memory_format=row_major)
        return tape.call(aten.view.default, update, shape)
    if name in ("t", "transpose", *LAZY_VIEWS):
        return view._replace(differentiable=True).apply(tape, update)
    if name == "permute":
        order = [dim % len(shape) for dim in view_arguments[0]]
        return tape.call(aten.permute.default, update, invert_permutation(order))
    if name in ("slice", "select", "diagonal"):
        scatter = getattr(aten, f"{name}_scatter").default
        return tape.call(scatter, parent, update, *view_arguments)
    if name == "unbind":
        return tape.call(
            aten.select_scatter.default,
            parent,
            update,
            *view_arguments,
            view.output_index,
        )
    if name in ("split", "split_with_sizes"):
        assert view.output_index is not None
        sizes, dim = view_arguments
        start = (
            sizes * view.output_index
            if name == "split"
            else sum(sizes[: view.output_index])
        )
        end = start + update.layout.shape[dim]
        return tape.call(aten.slice_scatter.default, parent, update, dim, start, end)
    if name == "view_as_complex":
        return tape.call(aten.view_as_real.default, update)
    if name == "view_as_real":
        update = tape.call(
            aten.clone.default, update, memory_format=torch.contiguous_format
        )
        return tape.call(aten.view_as_complex.default, update)
    raise UnsupportedError(
        f"{tape.provenance}: cannot capture a write through {view.op.name}. "
        "Clone the view before writing to it."
    )
