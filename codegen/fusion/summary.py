"""The description of what fused, which `gradsmith ops` shows."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class FusionSummary:
    """The outcome of fusing one function."""

    #: The numbers of kernels that its cases have.
    kernel_counts: set[int] = field(default_factory=set)
    unfused_ops: set[str] = field(default_factory=set)
    #: The run-time conditions that the kernels require, in words.
    conditions: dict[str, None] = field(default_factory=dict)
    #: What runs if a condition on dimensions or indices is false.
    fallback: FusionSummary | None = None
    #: The outcome for the body of each loop that is not itself one kernel.
    loops: list[FusionSummary] = field(default_factory=list)

    @property
    def has_kernels(self) -> bool:
        return any(self.kernel_counts) or any(loop.has_kernels for loop in self.loops)

    def describe(self) -> str:
        clauses = [f"in each step of a loop: {loop.describe()}" for loop in self.loops]
        if any(self.kernel_counts) or self.unfused_ops or not clauses:
            prefix = "outside loops: " if clauses else ""
            clauses.append(prefix + self._describe_kernels())
        text = "; ".join(clauses)
        if not (self.conditions and self.has_kernels):
            return text
        fallback = self.fallback.describe() if self.fallback else "not fused"
        return f"if {' and '.join(self.conditions)}, {text}; otherwise {fallback}"

    def _describe_kernels(self) -> str:
        count = max(self.kernel_counts, default=0)
        names = ", ".join(sorted(self.unfused_ops))
        if count == 0:
            cause = (
                f"no row kernel for {names}" if names else "there is nothing to compute"
            )
            return f"not fused: {cause}"
        bound = "up to " if len(self.kernel_counts - {0}) > 1 else ""
        kernels = "one kernel" if count == 1 else f"{bound}{count} kernels"
        suffix = f", around {names}, for which there is no row kernel" if names else ""
        return f"fused into {kernels}{suffix}"
