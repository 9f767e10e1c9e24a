"""Rules that a spec declares by calling them, and that the user implements in Python."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from gradsmith.errors import GradsmithError, UnsupportedError


class HandWrittenRule:
    """A declared rule. Makers call it, and `define` supplies its body."""

    def __init__(
        self, declaration: Callable[..., Any], gradient_types: Mapping[str, type]
    ) -> None:
        self.name = declaration.__name__
        self.__signature__ = inspect.signature(declaration)
        self._module_name = declaration.__module__
        self._gradient_types = gradient_types
        self._body: Callable[..., Any] | None = None

    def define[Body: Callable[..., Any]](self, body: Body) -> Body:
        """Use `body` as the rule, or raise GradsmithError if its parameters differ."""
        parameter_names = list(self.__signature__.parameters)
        try:
            inspect.signature(body).bind(*parameter_names)
        except TypeError as error:
            raise GradsmithError(
                f"the body of `{self.name}` must take ({', '.join(parameter_names)}): "
                f"{error}."
            ) from None
        self._body = body
        return body

    def __call__(self, *arguments: Any) -> Any:
        if self._body is None:
            raise UnsupportedError(
                f"the hand-written rule `{self.name}` has no Python body. Write "
                f"`def {self.name}({', '.join(self.__signature__.parameters)})` under "
                f"`@{self._module_name}.{self.name}.define`."
            )
        result = self._body(*arguments)
        grads = [result] if len(self._gradient_types) == 1 else result
        if not self._matches_gradient_types(grads):
            expected_types = ", ".join(
                f"{name}: {gradient_type.__name__}"
                for name, gradient_type in self._gradient_types.items()
            )
            raise GradsmithError(
                f"the body of `{self.name}` must return ({expected_types}), each of "
                f"which may be None, but it returned a {type(result).__name__}."
            )
        return result

    def _matches_gradient_types(self, grads: object) -> bool:
        gradient_types = self._gradient_types.values()
        if not isinstance(grads, (list, tuple)) or len(grads) != len(gradient_types):
            return False
        return all(
            grad is None
            or isinstance(grad, list | tuple if gradient_type is list else Tensor)
            for grad, gradient_type in zip(grads, gradient_types, strict=True)
        )


def hand_written(**gradients: type) -> Callable[[Callable[..., Any]], HandWrittenRule]:
    """Declare a rule that returns `gradients`, each of type `Tensor` or `list`."""
    return lambda declaration: HandWrittenRule(declaration, gradients)
