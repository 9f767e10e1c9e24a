"""The properties of an operator, read once from its schema and tags."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import torch

from gradsmith import internals

aten = torch.ops.aten

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_VALUE_TAGS = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
_ASSERTION_OPS = {"_assert_async", "_assert_scalar", "_linalg_check_errors"}


def parse_op_names(text: str, prefix: str = "") -> frozenset[str]:
    """Return the whitespace-separated names in `text`, each with `prefix` prepended."""
    return frozenset(prefix + name for name in text.split())


class Operator:
    """An `OpOverload`, or a Python function on symbolic numbers."""

    #: The subgraphs that a `ControlFlowOperator` calls.
    bodies: Sequence[Any] = ()

    def __init__(self, target: Any) -> None:
        self.target: Any = target
        schema = internals.dispatch.get_schema(target)
        tags = getattr(target, "tags", ())
        self.is_python = schema is None
        self.parameters: list[Any] = schema.arguments if schema else []
        self.returns: list[Any] = schema.returns if schema else []
        #: The dispatcher's name, such as "aten::sum.dim_IntList", and its "sum".
        self.name: str = self.target.name() if schema else target.__name__
        internals.compatibility.check_schemas([self.name])
        self.short_name = self.name.rpartition("::")[2].partition(".")[0]
        self.is_aten = self.name.startswith("aten::")
        self.mutated_indices = [
            index
            for index, parameter in enumerate(self.parameters)
            if parameter.alias_info is not None and parameter.alias_info.is_write
        ]
        self.is_view = not self.mutated_indices and any(
            result.alias_info is not None for result in self.returns
        )
        self.shares_memory = self.is_view or self.short_name in _UNDECLARED_VIEWS
        self.is_composite = bool(schema) and internals.dispatch.is_composite_implicit(
            target
        )
        self.is_pointwise = torch.Tag.pointwise in tags
        self.reads_values = any(tag in tags for tag in _VALUE_TAGS)
        self.changes_layout = torch.Tag.inplace_view in tags
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_core = torch.Tag.core in tags
        self.has_effect = self.short_name in _ASSERTION_OPS or (
            not self.is_aten and schema is not None and not self.returns
        )
        self.reads_only_layout = self.is_aten and (
            self.short_name.endswith("_like") or self.short_name.startswith("new_")
        )
        self.stops_gradient = self.reads_only_layout or self.name == "aten::detach"

    def consumes_rng(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Return whether this call of a random operator advances the generator."""
        named_arguments = zip(self._defaults, self.bind(args, kwargs), strict=True)
        return all(
            item != 0 for (name, _), item in named_arguments if name == "dropout_p"
        )

    @cached_property
    def _defaults(self) -> list[tuple[str, Any]]:
        return [
            (parameter.name, _get_default_value(parameter))
            for parameter in self.parameters
        ]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Return all arguments in schema order, with defaults filled in."""
        remaining_defaults = self._defaults[len(args) :]
        return [
            *args,
            *[kwargs.get(name, default) for name, default in remaining_defaults],
        ]

    def call_positionally(self, arguments: Sequence[Any]) -> Any:
        """Call the operator with all its `arguments` in schema order, as `bind` returns them."""
        pairs = list(zip(self.parameters, arguments, strict=True))
        return self.target(
            *[item for parameter, item in pairs if not parameter.kwarg_only],
            **{
                parameter.name: item
                for parameter, item in pairs
                if parameter.kwarg_only
            },
        )

    @cached_property
    def tensor_indices(self) -> list[int]:
        """The indices of the `Tensor` and `Tensor?` parameters."""
        type_names = [str(parameter.type) for parameter in self.parameters]
        return [
            index
            for index, type_name in enumerate(type_names)
            if type_name in ("Tensor", "Optional[Tensor]")
        ]

    @cached_property
    def scalar_overload(self) -> Operator | None:
        """The overload that takes a number where this one takes its second tensor."""
        expected_types = _get_argument_types(self.parameters)
        expected_types[1:2] = ["number"]
        return self._find_overload([self.short_name], expected_types)

    @cached_property
    def functional(self) -> Operator | None:
        """The functional variant of this in-place or `out=` operator, if it has one."""
        name = self.short_name
        if name.startswith("__i"):
            base_name = "__" + name.removeprefix("__i")
        else:
            base_name = name.removesuffix("_")
        input_parameters = [
            parameter for parameter in self.parameters if not parameter.is_out
        ]
        return self._find_overload(
            [f"{base_name}_functional", base_name],
            _get_argument_types(input_parameters),
        )

    def _find_overload(self, names: list[str], types: list[str]) -> Operator | None:
        namespace = getattr(torch.ops, self.name.partition("::")[0])
        for packet in filter(None, (getattr(namespace, name, None) for name in names)):
            for overload in packet.overloads():
                target = getattr(packet, overload)
                if (
                    _get_argument_types(internals.dispatch.get_schema(target).arguments)
                    == types
                ):
                    candidate = get_operator(target)
                    if (
                        not candidate.mutated_indices
                        and internals.dispatch.is_dispatched(target)
                    ):
                        return candidate
        return None


@cache
def get_operator(target: Callable[..., Any]) -> Operator:
    """Return the unique Operator for `target`."""
    return Operator(target)


def _get_argument_types(parameters: Sequence[Any]) -> list[str]:
    return [str(parameter.type) for parameter in parameters]


def _get_default_value(parameter: Any) -> Any:
    """Return the default of `parameter`, decoding enums that schemas store as integers."""
    default = parameter.default_value
    if isinstance(default, int):
        type_name = str(parameter.real_type)
        if "MemoryFormat" in type_name:
            return (torch.contiguous_format, torch.preserve_format)[default]
        if "ScalarType" in type_name:
            return {4: torch.int64, 6: torch.float32}[default]
        if "Layout" in type_name:
            return torch.strided
    return default
