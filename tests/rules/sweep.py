"""Compares `build_backward` with eager mode on PyTorch's own OpInfo samples, in float64.

    python -m tests.rules.sweep                        every op, in every mode
    python -m tests.rules.sweep 'linalg.*' sum -m strict -v
    python -m tests.rules.sweep --device cuda

The exit status is 1 if any op gives a wrong value.
"""

import argparse
import fnmatch
import random
import sys
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.rules.samples import MismatchError, SampleProgram

MODES = {
    "strict": {"strict": True},
    "fallbacks": {},
    "primitives": {"strict": True, "primitives": True},
    "cpp": {"strict": True, "makers": "cpp"},
    "second": {"strict": True, "order": 2},
}
#: The C++ makers need a native build, so they run only with `-m cpp`.
DEFAULT_MODES = [mode for mode in MODES if mode != "cpp"]
MATCH, EAGER_UNRELIABLE = "matches eager", "eager is no judge"
RAISES, WRONG = "raises", "wrong value"


@dataclass
class Failure:
    kind: str
    sample_index: int
    error: Exception

    def __str__(self):
        reason = " ".join(str(self.error).split())
        name = "" if self.kind == WRONG else f"{type(self.error).__name__}: "
        return f"{self.kind} on sample {self.sample_index}: {name}{reason[:240]}"


def find_differentiable_ops(patterns=("*",), dtype=torch.float64, device="cpu"):
    return [
        op
        for op in op_db
        if op.supports_autograd
        and dtype in op.supported_backward_dtypes(device)
        and any(fnmatch.fnmatchcase(op.full_name, pattern) for pattern in patterns)
    ]


def make_programs(op, limit=None, dtype=torch.float64, device="cpu"):
    """Map sample indices to programs of `op`: all, or a seeded subset of size `limit`."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = list(op.sample_inputs(device, dtype, requires_grad=True))
    indices = range(len(samples))
    if limit is not None and limit < len(samples):
        indices = sorted(random.Random(op.full_name).sample(indices, limit))
    return {index: SampleProgram(op, samples[index]) for index in indices}


def run_mode(programs, mode):
    """Return the failures, wrong values first, and a counter of the `EAGER_*` reasons."""
    failures, reason_counts = [], Counter()
    for index, program in programs.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                if reason := program.check(**MODES[mode]):
                    reason_counts[reason] += 1
        except Exception as error:
            kind = WRONG if isinstance(error, MismatchError) else RAISES
            failures.append(Failure(kind, index, error))
    return sorted(failures, key=lambda failure: failure.kind != WRONG), reason_counts


def run_sweep(ops, modes, limit, dtype, device, verbose):
    """Print failures and a summary. Return the op count per outcome for each mode."""
    counts = {mode: Counter() for mode in modes}
    sample_count = 0
    for op in ops:
        programs = make_programs(op, limit, dtype, device)
        sample_count += len(programs)
        results_by_mode = {}
        for mode in modes:
            # If the strict build succeeds, allowing fallbacks builds the same graphs.
            reuses_strict_result = (
                mode == "fallbacks"
                and "strict" in results_by_mode
                and not results_by_mode["strict"][0]
            )
            results_by_mode[mode] = (
                results_by_mode["strict"]
                if reuses_strict_result
                else run_mode(programs, mode)
            )
            failures, reason_counts = results_by_mode[mode]
            counts[mode][
                (
                    failures[0].kind
                    if failures
                    else EAGER_UNRELIABLE if reason_counts else MATCH
                )
            ] += 1
            for reason, count in reason_counts.items():
                fraction = f"{count} of {len(programs)}"
                print(f"{op.full_name} [{mode}] {fraction}: {reason}", flush=True)
            if failures:
                fraction = f"{len(failures)} of {len(programs)}"
                print(f"{op.full_name} [{mode}] {fraction}: {failures[0]}", flush=True)
            if failures and verbose:
                print(programs[failures[0].sample_index])
                traceback.print_exception(failures[0].error, file=sys.stdout)
    print(f"\n{len(ops)} ops, {sample_count} samples")
    for mode, count in counts.items():
        kinds = (
            f"{kind}: {count[kind]}"
            for kind in (MATCH, EAGER_UNRELIABLE, RAISES, WRONG)
        )
        print(f"{mode:<11}", ", ".join(kinds))
    return counts


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ops", nargs="*", default=["*"], help="names or patterns")
    parser.add_argument(
        "-m", "--modes", nargs="+", choices=MODES, default=DEFAULT_MODES
    )
    parser.add_argument("-n", "--samples", type=int, help="maximum samples per op")
    parser.add_argument("-v", "--verbose", action="store_true", help="show tracebacks")
    parser.add_argument("--complex", action="store_true", help="use complex128")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    dtype = torch.complex128 if options.complex else torch.float64
    ops = find_differentiable_ops(options.ops, dtype, options.device)
    if not ops:
        parser.error("no differentiable OpInfo has such a name")
    torch.set_num_threads(1)
    counts = run_sweep(
        ops, options.modes, options.samples, dtype, options.device, options.verbose
    )
    return int(any(count[WRONG] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
