"""Converts between the calling conventions of the dispatcher and of generated code."""

from collections.abc import Callable, Sequence
from typing import Any

from gradsmith import internals


class Overload:
    """An operator overload that takes all arguments by position, in schema order."""

    def __init__(self, name: str) -> None:
        self.target = internals.library.get_operator(name)
        self.schema = internals.dispatch.get_schema(self.target)
        arguments = self.schema.arguments
        self.defaults = tuple(argument.default_value for argument in arguments)
        self.keywords = [argument.name for argument in arguments if argument.kwarg_only]
        self.has_one_output = len(self.schema.returns) == 1

    def normalize_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        """Return all arguments in schema order. The dispatcher omits default values."""
        arguments = args + self.defaults[len(args) :]
        if not kwargs:
            return arguments
        positional_count = len(arguments) - len(self.keywords)
        keyword_defaults = arguments[positional_count:]
        return arguments[:positional_count] + tuple(
            map(kwargs.get, self.keywords, keyword_defaults)
        )

    def call(
        self, arguments: Sequence[Any], function: Callable[..., Any] | None = None
    ) -> Any:
        """Call `function`, by default the overload, with keyword-only arguments by name."""
        positional_count = len(arguments) - len(self.keywords)
        kwargs = dict(zip(self.keywords, arguments[positional_count:], strict=True))
        return (function or self.target)(*arguments[:positional_count], **kwargs)

    def unpack_results(self, result: Any) -> Sequence[Any]:
        """Convert the overload's return value to one value for each output."""
        return (result,) if self.has_one_output else tuple(result)

    def pack_results(self, results: Sequence[Any]) -> Any:
        """Convert one value for each output to the overload's return value."""
        return results[0] if len(results) == 1 else tuple(results)
