"""The handle that `Tensor.register_hook` returns during tracing."""

from collections.abc import Callable
from typing import Any, Self

from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.node import NodeProvenance, Value


class TensorHook:
    """One call of `register_hook`, with the interface of `RemovableHandle`."""

    def __init__(
        self, function: Callable[..., Any], value: Value, provenance: NodeProvenance
    ) -> None:
        self.function, self.value, self.provenance = function, value, provenance
        self.is_removed = False
        #: Set when the forward ends. From then on the hook is part of the graphs.
        self.is_final = False

    def remove(self) -> None:
        """Unregister the hook. Raise `UnsupportedError` after the forward has ended."""
        if self.is_final:
            raise UnsupportedError(
                f"{self.provenance}: a hook that the model registers is part of its graphs, "
                "and can be removed only during the forward."
            )
        self.is_removed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.remove()
