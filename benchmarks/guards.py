"""The cost of the guards of `graphs.module()`, as a fraction of a training step."""

from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.support.models import MODELS, make_model
from gradsmith import build_backward

WARM_UP_STEPS = 20
MEASURED_STEPS = 50


def measure_seconds(function: Callable[[], Any]) -> float:
    start = perf_counter()
    function()
    return perf_counter() - start


def measure_guards(name: str) -> list[float]:
    """Return the seconds of a call's guards, cold and warm, and of a whole step."""
    model, inputs = make_model(name, "small")
    module = build_backward(model, (), inputs, strict=True).module()

    def run_step() -> None:
        module(**inputs).loss.backward()

    def check_guards() -> None:
        assert module._call.match_cached_trace((), inputs)  # type: ignore[operator, union-attr]

    for _ in range(WARM_UP_STEPS):
        run_step()
    # A step evicts the guarded objects from the CPU caches, so the first check is cold.
    samples = [
        list(map(measure_seconds, (check_guards, check_guards, run_step)))
        for _ in range(MEASURED_STEPS)
    ]
    return list(map(median, zip(*samples, strict=True)))


def main() -> None:
    print(f"{'small model':16}{'step':>10}{'guards, cold':>20}{'guards, warm':>20}")
    for name in MODELS:
        *guard_seconds, step_seconds = measure_guards(name)
        columns = "".join(
            f"{1e6 * duration:10.0f} us{duration / step_seconds:7.1%}"
            for duration in guard_seconds
        )
        print(f"{name:16}{1e3 * step_seconds:7.1f} ms{columns}")


if __name__ == "__main__":
    main()
