"""Lets the backward repeat a random operator, from the generator state that it drew from."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import Operator, get_operator

_NAMESPACE = "gradsmith_replay"
_library = torch.library.Library(_NAMESPACE, "DEF")
#: The replaying operator of each recording operator. Its first argument is the state.
REPLAY_OPS: dict[Operator, Operator] = {}


def get_rng_state(device: torch.device) -> Any:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_rng_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def use_rng_states(states: Mapping[torch.device, Tensor]) -> Iterator[None]:
    """Set the default generator of each device to its state until the context exits."""
    with ExitStack() as stack:
        for device, state in states.items():
            stack.callback(_set_rng_state, device, get_rng_state(device))
            _set_rng_state(device, state)
        yield


def is_replayable(node: Node) -> bool:
    """Return whether `record_rng_state` supports the random `node`."""
    op = node.op
    if not op.is_aten or len(op.returns) != len(node.outputs):
        return False
    if any(str(result.type) != "Tensor" for result in op.returns):
        return False
    device = node.outputs[0].layout.device
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_available())


def record_rng_state(node: Node) -> None:
    """Make the random `node` also return the state of its generator before the call."""
    device = node.outputs[0].layout.device
    node.args, node.kwargs = node.op.bind(node.args, node.kwargs), {}
    node.op = _define_operators(node.op, device)
    node.outputs.append(Value(_get_state_layout(device), node))
    for index, value in enumerate(node.outputs):
        value.path = (index,)
    node.result = tuple(node.outputs)


def count_cpu_state_bytes() -> int:
    return _get_state_layout(torch.device("cpu")).shape[0]


@cache
def _get_state_layout(device: torch.device) -> Layout:
    with internals.dispatch.disable_modes():
        return Layout.from_tensor(get_rng_state(device))


@cache
def _define_operators(op: Operator, device: torch.device) -> Operator:
    """Define the operators that record and replay `op` on `device`; return the first."""
    state_layout = _get_state_layout(device)

    def call_op(*args: Any) -> tuple[Tensor, ...]:
        result = op.call_positionally(args)
        return result if isinstance(result, tuple) else (result,)

    def record(*args: Any) -> tuple[Tensor, ...]:
        state = get_rng_state(device)
        return *call_op(*args), state

    def record_fake(*args: Any) -> tuple[Tensor, ...]:
        shape, _, dtype, state_device, _ = state_layout
        return *call_op(*args), torch.empty(shape, dtype=dtype, device=state_device)

    def replay(state: Tensor, *args: Any) -> Any:
        # `set_state` ignores a storage offset, which a saved-tensor hook may introduce.
        with use_rng_states({device: state.clone()}):
            return op.call_positionally(args)

    def replay_fake(state: Tensor, *args: Any) -> Any:
        return op.call_positionally(args)

    def define(
        prefix: str, schema: str, kernel: Any, fake: Any, *tags: Any
    ) -> Operator:
        overload = op.name.removeprefix("aten::").replace(".", "_")
        name = f"{prefix}_{overload}_{str(device).replace(':', '')}"
        _library.define(name + schema, tags=tags)
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        internals.library.register_fake(_library, f"{_NAMESPACE}::{name}", fake)
        return get_operator(getattr(getattr(torch.ops, _NAMESPACE), name).default)

    parameters = ", ".join(
        f"{internals.dispatch.format_schema_type(parameter.real_type)} {parameter.name}"
        for parameter in op.parameters
    )
    returns = ", ".join(["Tensor"] * len(op.returns))
    record_op = define(
        "record",
        f"({parameters}) -> ({returns}, Tensor)",
        record,
        record_fake,
        torch.Tag.nondeterministic_seeded,
    )
    REPLAY_OPS[record_op] = define(
        "replay",
        f"(Tensor rng_state, {parameters}) -> ({returns})",
        replay,
        replay_fake,
    )
    return record_op
