"""The interface through which traced tensors and op handlers use the tracer."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from torch import Tensor

from gradsmith.graph.ir.node import Node, NodeProvenance, Value
from gradsmith.graph.ir.operators import Operator
from gradsmith.graph.tracing.aliasing import Alias
from gradsmith.graph.tracing.hook_handle import TensorHook
from gradsmith.graph.tracing.tape import Tape


class TraceContext(Protocol):
    """The state and methods of `Tracer` that the modules below it need.

    A source is a real tensor that became an input of the graph. Entering the context
    makes the tracer the current dispatch mode.
    """

    tape: Tape
    #: Returns the traced tensor for a real tensor that is not an argument of the program.
    lift_tensor: Callable[[Tensor], Any]
    #: Maps the alias of each source to the graph input that holds its initial value.
    source_values: dict[Alias, Value]
    #: The real tensor of each source, by the id of its traced tensor.
    real_tensors: dict[int, Tensor]
    #: The value assigned to `.grad` of a source, by the id of its traced tensor.
    assigned_grads: dict[int, Tensor | None]
    #: Whether the program read a `.grad` of a source that it had not assigned.
    reads_real_grad: bool = False
    #: The aliases that do not share the version counter of their storage's owner.
    data_aliases: list[Alias]
    #: Each traced tensor whose `.data` was assigned, with its previous alias.
    rebound_tensors: list[tuple[Any, Alias]]
    #: Each leaf whose `requires_grad` was cleared, with its last active value, by id.
    frozen_leaves: dict[int, tuple[Tensor, Value]]
    #: The graph inputs on which the model called `requires_grad_()`.
    activated_inputs: set[Value]
    #: The graph inputs on which the model called `detach_()`.
    detached_inputs: set[Value]
    #: Maps each result of a mutating custom operator to the operator's name.
    non_differentiable: dict[Value, str]
    #: The tensor hooks that the model registered, in order.
    hooks: list[TensorHook]
    #: False once the model's forward has returned.
    is_inside_forward: bool

    def __enter__(self) -> Any: ...

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> None: ...

    def wrap_value(self, value: Value, requires_grad: bool = False) -> Any:
        """Return a traced tensor, or a symbolic number, that represents `value`."""

    def wrap_constant(self, tensor: Tensor) -> Tensor:
        """Return a traced tensor for a graph constant with the contents of `tensor`."""

    def get_alias(self, tensor: Tensor) -> Alias:
        """Return the alias of `tensor`. A real tensor is lifted first."""

    def read_value(self, tensor: Tensor) -> Value:
        """Return the current value of `tensor`, after all writes to its storage."""

    def read_values(self, items: Any) -> list[Any]:
        """Return `items` with `read_value` applied to each tensor, in nested lists too."""

    def read_constant(self, tensor: Tensor, operation: str) -> Tensor:
        """Return the real contents of a tensor that depends on no graph input.

        For any other tensor, raise an `UnsupportedError` that names `operation`.
        """

    def update_provenance(self) -> NodeProvenance:
        """Attribute the next nodes to the running line of user code, and return that."""

    def raise_unsupported(self, reason: str) -> NoReturn:
        """Raise an `UnsupportedError` with `reason` and the running line of user code."""

    def record(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        """Record a call of the functional `op` under the current grad mode."""

    def record_and_wrap(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Record a call of the functional `op`, and return its traced results."""

    def record_view(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Record a call of the view `op`. The traced results alias `args[0]`."""

    def discard_pending_activity(self) -> None:
        """Keep the activity of the last results, whatever autograd sets on them."""
