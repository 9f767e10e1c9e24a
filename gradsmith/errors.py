"""The errors that gradsmith raises on purpose."""


class GradsmithError(RuntimeError):
    """Something the user can act on. The command line prints it without a traceback."""


class UnsupportedError(GradsmithError, NotImplementedError):
    """The rules cannot give the right value for this call."""


class BuildError(GradsmithError):
    """The generated C++ could not be compiled or loaded."""


class IncompatibleTorchError(GradsmithError):
    """The installed PyTorch lacks a private name or a schema that gradsmith relies on."""


class MemoryBudgetError(GradsmithError):
    """A step cannot fit `memory_budget`. `minimum_bytes` is the least budget that it fits."""

    def __init__(self, budget: int, minimum_bytes: int) -> None:
        super().__init__(budget, minimum_bytes)
        self.budget, self.minimum_bytes = budget, minimum_bytes

    def __str__(self) -> str:
        return (
            f"memory_budget is too small: the least possible budget is {self.minimum_bytes} "
            f"bytes ({self.minimum_bytes / 2**20:.1f} MiB), got {self.budget}."
        )


class GuardError(GradsmithError):
    """A call does not fit what its graphs were built for."""

    def __init__(self, actual: str, expected: str | None = None) -> None:
        advice = f", but the graphs were built for {expected}. Build them again for this call."
        super().__init__(actual + (advice if expected else ""))


class SpecialSize(GuardError):
    """An allowed size needs graphs of its own, as 1 does, which broadcasts."""


class SharedMemory(GuardError):
    """An input that the graph writes to overlaps another input."""
