"""Names the arguments of an example call, and matches later calls against them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradsmith.errors import GuardError
from gradsmith.graph.ir.pytree import flatten
from gradsmith.graph.shapes import dynamic_dims
from gradsmith.graph.shapes.dynamic_dims import DynamicDims

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


class Arguments:
    """The arguments of one call, flattened into tensors and dynamic integers."""

    def __init__(
        self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._parameters = _get_parameters(model)
        self.positional_names = [
            name
            for name, parameter in self._parameters.items()
            if parameter.kind in _POSITIONAL
        ]
        self._positional_count = len(args)
        #: The positional count and keyword order, which hooks and `**kwargs` observe.
        self.calling_convention = len(args), list(kwargs)
        self._named_arguments = self._bind_names(args, kwargs)
        #: Whether these come from a call of `module()`, so tensor identity matters.
        self.is_real_call = False
        self.set_dynamic_dims({})
        devices = [
            value.device for _, value in self.leaves if isinstance(value, Tensor)
        ]
        real_devices = [device for device in devices if device.type != "meta"]
        #: The device that meta tensors represent.
        self.device = real_devices[0] if real_devices else torch.device("cpu")

    def set_dynamic_dims(self, dynamic: DynamicDims) -> None:
        """Set the dynamic dimensions. `dynamic` is keyed by the path of each leaf."""
        self.dynamic = {path: sizes for path, sizes in dynamic.items() if sizes}
        #: Each tensor or dynamic integer, with its dotted path.
        self.leaves: list[tuple[str, Any]] = []
        self.structure = flatten(self._named_arguments, self.leaves, self.dynamic)

    def apply_dynamic_shapes(self, spec: Any) -> None:
        """Set the dynamic dimensions from `spec`, in the format of `torch.export`."""
        named_arguments = self._named_arguments
        if isinstance(spec, (list, tuple)):  # in the order of the signature
            order = [*self._parameters, *named_arguments]
            named_arguments = {
                name: named_arguments[name] for name in order if name in named_arguments
            }
        variadic_names = [
            name
            for name in list(self._named_arguments)[: self._positional_count]
            if name not in self.positional_names
        ]
        for name, parameter in self._parameters.items():
            if (
                parameter.kind == parameter.VAR_POSITIONAL and variadic_names
            ):  # torch.export nests these
                if isinstance(spec, dict) and name in spec:
                    spec = {
                        **spec,
                        **dict(zip(variadic_names, spec[name] or (), strict=False)),
                    }
                    del spec[name]
                elif isinstance(spec, (list, tuple)) and len(spec) < len(
                    named_arguments
                ):
                    spec = [*spec[:-1], *spec[-1]]
        self.set_dynamic_dims(
            dict(dynamic_dims.parse_dynamic_shapes(spec, named_arguments))
        )

    def copy_dynamic_dims(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], ranges: Mapping[Any, Any]
    ) -> None:
        """Make the dimensions dynamic that are symbolic in `args` and `kwargs`."""
        example_leaves: list[tuple[str, Any]] = []
        flatten(self._bind_names(args, kwargs), example_leaves)
        self.set_dynamic_dims(
            {
                path: dynamic_dims.infer_dynamic_dims(value, ranges)
                for path, value in example_leaves
            }
        )

    def release_tensors(self) -> None:
        """Replace the example's tensors with placeholders, which `match` still accepts."""
        placeholder = torch.empty(0)
        self.leaves = [
            (path, placeholder if isinstance(leaf, Tensor) else leaf)
            for path, leaf in self.leaves
        ]
        self._named_arguments = {}

    def _bind_names(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        names = self.positional_names
        named_arguments = dict(zip(names, args, strict=False))
        for index in range(len(names), len(args)):
            named_arguments[f"arg{index}"] = args[index]
        for name in kwargs.keys() & named_arguments.keys():
            raise TypeError(f"got multiple values for argument {name!r}")
        return {**named_arguments, **kwargs}

    def call(self, model: Callable[..., Any], named_arguments: dict[str, Any]) -> Any:
        """Call `model`, passing each argument by position or keyword as the example does."""
        items = list(named_arguments.items())
        args = [value for _, value in items[: self._positional_count]]
        return model(*args, **dict(items[self._positional_count :]))

    def select_leaves(self, example: Arguments) -> list[Any]:
        """Return the leaves at the paths of `example.leaves`, which must be all of them."""
        leaves: list[tuple[str, Any]] = []
        flatten(self._named_arguments, leaves, example.dynamic)
        by_path, paths = dict(leaves), [path for path, _ in example.leaves]
        if by_path.keys() != set(paths):
            raise GuardError(f"the arguments hold {list(by_path)}", str(paths))
        return example.check_leaf_types([by_path[path] for path in paths])

    def list_example_containers(self) -> list[Any]:
        return list(self.structure.iterate_containers(self._named_arguments))

    def list_containers(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        return list(self.structure.iterate_containers(self._bind_names(args, kwargs)))

    def match(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        ignores_objects: bool = False,
    ) -> list[Any]:
        """Return the leaves of a call. Raises `GuardError` if anything else differs."""
        leaves: list[Any] = []
        self.structure.match(
            self._bind_names(args, kwargs), leaves, "", ignores_objects
        )
        return self.check_leaf_types(leaves)

    def check_leaf_types(self, leaves: list[Any]) -> list[Any]:
        """Return `leaves`. Raises `GuardError` if a tensor and an int are interchanged."""
        for (name, example), value in zip(self.leaves, leaves, strict=True):
            if isinstance(example, Tensor) != isinstance(value, Tensor):
                expected = "a tensor" if isinstance(example, Tensor) else "an int"
                raise GuardError(f"`{name}` is a {type(value).__name__}", expected)
        return leaves


def _get_parameters(model: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    function = model.forward if isinstance(model, nn.Module) else model
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a built-in function
        return {}
