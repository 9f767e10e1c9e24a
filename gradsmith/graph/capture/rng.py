"""Records a model's seeding and forking of the random generators as graph nodes."""

import threading
from typing import Any

import torch

from gradsmith import internals
from gradsmith.graph.ir.operators import get_operator
from gradsmith.graph.tracing.tracer import Tracer


class _ForkStack(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Any] = []


_fork_stack = _ForkStack()


def _seed_generators(seed: int) -> None:
    torch.random.manual_seed(seed)


def _fork_generators() -> None:
    _fork_stack.contexts.append(torch.random.fork_rng())
    _fork_stack.contexts[-1].__enter__()


def _restore_generators() -> None:
    _fork_stack.contexts.pop().__exit__(None, None, None)


_library = torch.library.Library("gradsmith_random", "DEF")
_KERNELS: dict[str, Any] = {
    "seed(int seed)": _seed_generators,
    "seed_gpu(int seed)": torch.cuda.random.manual_seed,
    "seed_gpus(int seed)": torch.cuda.random.manual_seed_all,
    "fork()": _fork_generators,
    "restore()": _restore_generators,
}
for _schema, _kernel in _KERNELS.items():
    _name = _library.define(f"{_schema} -> ()", tags=torch.Tag.nondeterministic_seeded)
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    internals.library.register_fake(
        _library, f"gradsmith_random::{_name}", lambda *_: None
    )


class RngInterceptor:
    """Replaces `torch.manual_seed`, `get_rng_state` and `set_rng_state` in a capture."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        #: Each state that `get_rng_state` returned, with the step count at that time.
        self._saved_states: list[tuple[torch.Tensor, int]] = []
        self._restore_step_count: int | None = None

    def manual_seed(self, seed: int) -> torch.Generator:
        self.record_seed("seed", seed)
        return torch.default_generator

    def record_seed(self, name: str, seed: int) -> None:
        self._record_op(name, int(seed) - (int(seed) >= 2**63) * 2**64)

    def get_rng_state(self) -> torch.Tensor:
        self._saved_states.append(
            (torch.default_generator.get_state(), len(self._tracer.tape.steps))
        )
        return self._saved_states[-1][0]

    def set_rng_state(self, state: torch.Tensor) -> None:
        if self._saved_states and self._saved_states[-1][0] is state:
            _, step_count = self._saved_states.pop()
            steps = self._tracer.tape.steps
            if any(getattr(step, "has_effect", False) for step in steps[step_count:]):
                self._record_op("fork")
                steps.insert(step_count, steps.pop())
                self._record_op("restore")
            self._restore_step_count = len(steps)
        else:
            self._tracer.raise_unsupported(
                "a graph can restore only the generator's latest saved state"
            )

    def set_gpu_state(self, *args: Any, **kwargs: Any) -> None:
        """Raise unless this follows `set_rng_state`, whose node restores the GPUs too."""
        if self._restore_step_count != len(self._tracer.tape.steps):
            self._tracer.raise_unsupported(
                "a graph restores a GPU's generator only just after the CPU's; "
                "use torch.random.fork_rng"
            )

    def _record_op(self, name: str, *arguments: int) -> None:
        target = getattr(torch.ops.gradsmith_random, name).default
        self._tracer.tape.record(get_operator(target), arguments, {})
