"""Compares the speed of `gradsmith extract` with the method of GraphNet's extractor.

The baseline allocates real inputs, traces with `aot_module_simplified` and runs both
graphs once. It writes no files and checks nothing. Set GRAPHNET to a checkout of
PaddlePaddle/GraphNet to use a seeded selection of its samples. Otherwise the samples
are generated from benchmarks/support/models.py.
"""

import gc
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.support.results import record_speedup
from gradsmith.extract import extract
from gradsmith.extract.analysis.subgraphs import SUBGRAPH_KINDS, mine_subgraphs
from gradsmith.extract.driver.runner import DEFAULT_SUBGRAPH_SIZES
from gradsmith.extract.driver.store import Store
from gradsmith.extract.format.program import Program
from gradsmith.extract.format.sample_files import (
    MODEL_FILE,
    WEIGHT_META_FILE,
    read_sample_files,
)

BASELINE_SAMPLE_COUNT = 8
GRAPHNET_SAMPLE_COUNT = 100
MAX_BASELINE_NUMEL = 100_000_000  # The baseline's inputs must fit in memory.


def select_graphnet_samples(checkout: Path) -> list[Path]:
    directories = sorted(
        path.parent for path in checkout.glob(f"samples/**/{WEIGHT_META_FILE}")
    )
    return random.Random(0).sample(directories, GRAPHNET_SAMPLE_COUNT)


def generate_samples(directory: Path) -> list[Path]:
    from benchmarks.support.models import MODELS

    factory_file = directory / "factories.py"
    lines = ["from benchmarks.support.models import make_model"]
    for name in MODELS:
        lines.append(f"def {name}():")
        lines.append(f"    model, inputs = make_model({name!r}, 'small')")
        lines.append("    return model, (), inputs")
    factory_file.write_text("\n".join(lines))
    report = extract([f"{factory_file}:{name}" for name in MODELS], directory, jobs=0)
    assert not report.failures, report.table()
    return sorted((directory / "eval_forward").iterdir())


def is_baseline_compatible(sample: Path) -> bool:
    from gradsmith.extract.format.tensor_meta import parse_metas

    metas = parse_metas((sample / WEIGHT_META_FILE).read_bytes(), WEIGHT_META_FILE)
    is_small = sum(meta.numel for meta in metas) < MAX_BASELINE_NUMEL
    return is_small and b"cuda" not in (sample / MODEL_FILE).read_bytes()


def time_baseline(
    samples: list[Path], gradient_names_by_sample: dict[str, list[str]]
) -> dict[str, float]:
    """Return the time in seconds for each sample that the baseline supports."""
    import torch
    from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func

    from gradsmith.extract.frontend.sample_loader import ParsedSample
    from gradsmith.extract.worker.numerical_check import sample_tensor

    def compile_graph(graph: Any, inputs: Any) -> Any:
        return make_boxed_func(graph)

    durations = {}
    for directory in samples:
        start = time.perf_counter()
        sample = ParsedSample.parse(read_sample_files(directory), str(directory))
        trainable_names = gradient_names_by_sample[str(directory)]
        inputs = [
            sample_tensor(meta).requires_grad_(meta.name in trainable_names)
            for meta in sample.metas
        ]
        try:
            traced = aot_module_simplified(
                sample.forward.__self__, inputs, compile_graph, compile_graph
            )
            outputs = [
                x for x in traced(*inputs) if torch.is_tensor(x) and x.requires_grad
            ]
            torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])
        except RuntimeError:
            continue
        durations[str(directory)] = time.perf_counter() - start
    return durations


def time_gradsmith(samples: list[Path], output_directory: Path) -> float:
    """Return the in-process extraction time in seconds, excluding imports."""
    import torch._functorch.aot_autograd  # noqa: F401

    import gradsmith.extract.worker.pipeline  # noqa: F401

    gc.freeze()
    return time_extraction(samples, output_directory, jobs=0)[0]


def time_extraction(
    samples: list[Path], output_directory: Path, **options: Any
) -> tuple[float, Any]:
    start = time.perf_counter()
    report = extract(samples, output_directory, **options)
    assert not report.failures, report.table()
    return time.perf_counter() - start, report


def measure_peak_memory(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Return the result of `function(*args)`, and the peak resident set size in GB."""
    result = function(*args)
    status = Path("/proc/self/status")
    if not status.exists():
        return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # On Linux, ru_maxrss starts from the size of the parent process.
    return result, int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e6


def run_in_new_process(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_peak_memory, function, *args).result()


def read_gradient_names(output_directory: Path, report: Any) -> dict[str, list[str]]:
    names = {}
    for entry in report.sections["models"]:
        if "folders" in entry:
            path = (
                output_directory / entry["folders"]["train_backward"] / "signature.json"
            )
            slots = json.loads(path.read_text())["outputs"]
            names[entry["source"]] = [slot["target"] for slot in slots]
    return names


def time_subgraph_search(output_directory: Path, partition_count: int) -> float:
    """Return the mean time to mine one of `partition_count` subsets of the traces."""
    traces = sorted(map(str, Store(output_directory).records_directory.glob("*.trace")))

    def load_program(path: str) -> Program:
        return Program.from_json(Path(path).read_bytes())

    start = time.perf_counter()
    for partition_index in range(partition_count):
        mine_subgraphs(
            traces[partition_index::partition_count],
            load_program,
            SUBGRAPH_KINDS,
            DEFAULT_SUBGRAPH_SIZES,
        )
    return (time.perf_counter() - start) / partition_count


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        checkout = os.environ.get("GRAPHNET")
        samples = (
            select_graphnet_samples(Path(checkout).resolve())
            if checkout
            else generate_samples(work_directory)
        )
        print(
            f"{len(samples)} samples from {'GraphNet' if checkout else 'benchmarks.support.models'}"
        )

        one_worker_time, report = time_extraction(
            samples, work_directory / "one", jobs=1
        )
        two_worker_time, _ = time_extraction(samples, work_directory / "two", jobs=2)
        print(
            f"one worker {one_worker_time:.1f} s, "
            f"two workers {two_worker_time:.1f} s: "
            f"{one_worker_time / two_worker_time:.2f}x"
        )

        gradient_names_by_sample = read_gradient_names(work_directory / "one", report)
        compatible_samples = [
            sample
            for sample in samples
            if str(sample) in gradient_names_by_sample
            and is_baseline_compatible(sample)
        ]
        baseline_durations, baseline_peak = run_in_new_process(
            time_baseline,
            compatible_samples[:BASELINE_SAMPLE_COUNT],
            gradient_names_by_sample,
        )
        gradsmith_time, gradsmith_peak = run_in_new_process(
            time_gradsmith,
            list(map(Path, baseline_durations)),
            work_directory / "compared",
        )
        baseline_time = sum(baseline_durations.values())
        print(
            f"{len(baseline_durations)} samples, one process for each side: "
            f"gradsmith {gradsmith_time:.2f} s and "
            f"{gradsmith_peak:.2f} GB, "
            f"baseline {baseline_time:.1f} s and {baseline_peak:.2f} GB: "
            f"{baseline_time / gradsmith_time:.1f}x"
        )
        if checkout:
            speedup = baseline_time / gradsmith_time
            record_speedup("Extracting a sample", "tracing with real inputs", speedup)

        mining_time, report = time_extraction(
            samples, work_directory / "mined", jobs=2, subgraphs=["typical", "fusible"]
        )
        sample_counts = {
            kind: len(entries) for kind, entries in report.sections.items()
        }
        print(
            f"extracting and mining on two workers: {mining_time:.1f} s for {sample_counts}"
        )
        partition_time, total_time = (
            time_subgraph_search(work_directory / "mined", partition_count)
            for partition_count in (10, 1)
        )
        print(
            f"the search alone: {total_time:.1f} s, "
            f"{total_time / partition_time:.1f}x that of a tenth"
        )


if __name__ == "__main__":
    main()
