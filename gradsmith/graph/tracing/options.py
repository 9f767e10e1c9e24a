"""The options of `build_backward` that affect tracing, differentiation and partitioning."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from numbers import Real
from typing import Any

from gradsmith.eager import controller
from gradsmith.errors import GradsmithError
from gradsmith.makers.registry import OpRule

LSTM_OP = "aten::mkldnn_rnn_layer"


@dataclass(frozen=True)
class BuildOptions:
    """The `primitives`, `strict`, `makers` and `memory_budget` arguments of `build_backward`."""

    primitives: bool = False
    strict: bool = False
    makers: str = "python"
    memory_budget: int | None = None
    #: Whether the forward writes an optimizer's updates to its inputs, as they are ready.
    updates_in_place: bool = False
    #: Whether another process runs the graphs. It lacks the ops that replay random draws.
    is_exported: bool = False
    #: Whether `LSTM_OP` runs in grad mode, in which alone it saves what its backward kernel needs.
    fills_lstm_workspace: bool = False
    #: Whether Inductor compiles the graphs.
    is_compiled: bool = False
    _controller_choices: dict[str, tuple[bool, bool]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.makers not in ("python", "cpp"):
            raise GradsmithError(
                f'makers must be "python" or "cpp", not {self.makers!r}.'
            )
        budget = self.memory_budget
        is_number = isinstance(budget, Real) and not isinstance(budget, bool)
        if budget is not None and not (is_number and budget >= 0):
            raise GradsmithError(
                f"memory_budget must be a non-negative number of bytes, not {budget!r}."
            )

    def should_keep_kernel(self, op: str) -> bool:
        """Return whether the operator named `op` must not be decomposed."""
        return self._get_controller_choice(op)[0]

    def should_use_composite(self, op: str) -> bool:
        """Return whether the maker of `op` should use composites, not backward kernels."""
        if op == LSTM_OP and not self.fills_lstm_workspace:
            return True
        is_on_skip_list, prefers_composite = self._get_controller_choice(op)
        return not is_on_skip_list and (self.primitives or prefers_composite)

    def _get_controller_choice(self, op: str) -> tuple[bool, bool]:
        """Return the Controller's settings for `op`: (on skip list, prefers composite).

        They are cached, so that graphs derived later agree with the first.
        """
        if op not in self._controller_choices:
            is_on_skip_list = controller.is_on_skip_list(op)
            self._controller_choices[op] = (
                is_on_skip_list,
                controller.should_use_composite(op),
            )
        return self._controller_choices[op]

    def run_maker(
        self, rule: OpRule, composite: bool, *maker_arguments: Sequence[Any]
    ) -> Any:
        """Run the grad maker of `rule`, and return a gradient for each input.

        `maker_arguments` are the inputs, outputs, output gradients and
        `needs_input_grad`.
        """
        if self.makers == "cpp":
            native = import_module("gradsmith.native.makers")
            return native.run_cpp_maker(rule, *maker_arguments, composite)
        assert rule.maker is not None
        return rule.maker(*maker_arguments).run(composite)
