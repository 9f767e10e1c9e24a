"""Creates the guards on the Python state that a trace read."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from gradsmith import internals
from gradsmith.errors import GuardError
from gradsmith.graph.ir.pytree import format_brief
from gradsmith.graph.python_state.accessors import (
    ABSENT,
    AttributeAccessor,
    ClassAccessor,
    GlobalsAccessor,
    NamespaceAccessor,
    PropertyAccessor,
    SequenceAccessor,
    SetAccessor,
    StateAccessor,
)
from gradsmith.graph.python_state.guard_set import Guard, make_error
from gradsmith.graph.python_state.introspection import has_user_data
from gradsmith.graph.python_state.snapshot import StateSnapshot

#: Longer containers are compared by a native loop.
_MAX_UNROLLED_LENGTH = 64


def iterate_state_guards(
    snapshot: StateSnapshot, written_keys: dict[StateAccessor, Collection[Any]]
) -> Iterator[Guard]:
    """Yield the guards on all but tensors. `written_keys` are those that a call changes."""
    attribute_names = snapshot.loaded_names | snapshot.appended_names
    empty_dicts = snapshot.empty_dicts
    yield Guard(
        "not any({0})",
        (tuple(value for value, _ in empty_dicts),),
        lambda tensors: _explain_new_key(
            next(StateAccessor(*entry) for entry in empty_dicts if entry[0]), tensors
        ),
    )
    for accessor in snapshot.accessors:
        written = written_keys.get(accessor, ())
        if isinstance(accessor, NamespaceAccessor):
            yield from _guard_namespace(snapshot, accessor, attribute_names, written)
        elif accessor.is_read:
            yield from _guard_container(accessor)


def _guard_namespace(
    snapshot: StateSnapshot,
    accessor: NamespaceAccessor,
    read_names: set[str],
    written: Collection[Any],
) -> Iterator[Guard]:
    """A store of the value that a name already had is no write, so it is guarded too."""
    before, target, owner = accessor.before, accessor.target, accessor.owner
    stored_names = snapshot.stored_names
    if isinstance(accessor, GlobalsAccessor):
        is_module = owner is not None
        read_names = (
            accessor.loaded_names | read_names if is_module else accessor.loaded_names
        )
        stored_names = (
            accessor.used_names | stored_names if is_module else accessor.used_names
        )
    is_library_class = isinstance(accessor, ClassAccessor) and not has_user_data(
        accessor
    )
    for key, value in before.items():
        if is_library_class and _is_unused_member(snapshot, key, value):
            continue
        is_used = key in stored_names or key == "cell_contents"
        if accessor.is_read or key in read_names or (is_used and key not in written):
            if not isinstance(value, Tensor) or id(value) not in snapshot.tensors:
                yield _guard_value(accessor, key, value, key not in written)
            elif (accessor, key) not in snapshot.tensors[id(value)][1]:
                yield _guard_value(accessor, key, value, False)
    if isinstance(accessor, AttributeAccessor):
        return
    explain = partial(_explain_new_key, accessor)
    # An insertion changes the length, or else, after a deletion, the last key.
    yield Guard(
        "len({0}) == {1} and next(reversed({0}), None) is {2} "
        "or has_no_new_names({0}, {3}, {4})",
        (target, len(before), next(reversed(before), None), before)
        + (None if accessor.is_read else read_names,),
        explain,
        watched_dict=accessor.get_backing_dict(),
    )
    if not isinstance(accessor, (GlobalsAccessor, ClassAccessor)):
        yield Guard(
            "type({0}) is {1} and {0}.__dict__ is {2}",
            (owner, accessor.owner_class, target),
            make_error(
                f"the class of `{accessor.get_path()}` was changed", "its old one"
            ),
        )


def _is_unused_member(snapshot: StateSnapshot, name: str, member: Any) -> bool:
    """Match the metadata of a library's class, and its methods that did not run."""
    if type(member) is FunctionType:
        is_decorated = hasattr(member, "__wrapped__")
        return not is_decorated and id(member.__code__) not in snapshot.started_code
    return name.startswith("__") and not callable(member)


def _guard_container(accessor: StateAccessor) -> Iterator[Guard]:
    before, target = accessor.before, accessor.target
    explain = partial(_explain_new_key, accessor)
    if isinstance(accessor, SetAccessor):
        yield Guard("{0} == {1}", (target, set(before)), explain)
        return
    elements = target
    if isinstance(accessor, SequenceAccessor):
        yield Guard("len({0}) == {1}", (target, len(before)), explain)
    elif not isinstance(accessor, PropertyAccessor):
        base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
        # An OrderedDict can be reordered without modifying its underlying dict.
        watched_dict = target if base is dict else None
        operands = base.keys(target), list(before)
        yield Guard("[*{0}] == {1}", operands, explain, watched_dict=watched_dict)
        elements = base.values(target)
    values = tuple(before.values())
    if len(values) > _MAX_UNROLLED_LENGTH and not any(
        isinstance(x, Tensor) for x in values
    ):
        yield Guard("all(map(is_, {0}, {1}))", (elements, values), explain)
        return
    for key, value in before.items():
        if not isinstance(value, Tensor):
            yield _guard_value(accessor, key, value, True)


def _guard_value(
    accessor: StateAccessor, key: Any, value: Any, is_input: bool
) -> Guard:
    """`is_input` is False if the model itself changes the value."""
    lookup = (
        AttributeAccessor.lookup
        if value is ABSENT and isinstance(accessor, AttributeAccessor)
        else accessor.lookup
    )
    template = f"{lookup} is {{2}}"
    if isinstance(accessor, PropertyAccessor):
        template = f"is_same({lookup}, {{2}})"
    elif not (value is None or type(value) is bool or callable(value)):
        template += f" or is_same({lookup}, {{2}})"
    is_mode = key == "training" and isinstance(
        getattr(accessor, "owner", None), nn.Module
    )
    explain = partial(_explain_value, accessor, key, value, is_mode)
    is_strict = is_input and (is_mode or key == "the default dtype")
    return Guard(
        template,
        (accessor.target, key, value),
        explain,
        is_strict,
        accessor.get_backing_dict(),
    )


def _explain_value(
    accessor: StateAccessor, key: Any, expected: Any, is_mode: bool, tensors: list[Any]
) -> GuardError:
    value, path = accessor.read().get(key, ABSENT), accessor.get_path()
    if isinstance(accessor, PropertyAccessor):
        if key == "state":
            return GuardError(f"`{path}` was modified", "its earlier contents")
        return GuardError(f"{key} is {value}", str(expected))
    if isinstance(getattr(accessor, "owner", None), nn.Module):
        module = f"`{path}`" if path else "the model"
        if is_mode:
            modes = ("eval mode", "train mode")
            return GuardError(
                f"{module} is in {modes[not expected]}", modes[bool(expected)]
            )
        if isinstance(value, (int, float, str)):
            return GuardError(
                f"{module} has {key}={value!r}", f"{key}={format_brief(expected)}"
            )
    if isinstance(expected, nn.Module) or format_brief(value) == format_brief(expected):
        return GuardError(
            f"`{accessor.get_path(key)}` was replaced", "the earlier object"
        )
    return GuardError(
        f"`{accessor.get_path(key)}` is {format_brief(value)}", format_brief(expected)
    )


def _explain_new_key(accessor: StateAccessor, tensors: list[Any]) -> GuardError:
    path = accessor.get_path()
    if path.endswith(internals.modules.HOOK_TABLE_SUFFIX):
        return GuardError(
            f"A module's hooks were changed (`{path}`)", "the hooks that it had"
        )
    name = f"`{path}`" if path else "the model or its globals"
    return GuardError(f"the entries of {name} were changed", "the earlier entries")
