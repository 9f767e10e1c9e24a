"""Measures the time to export training graphs of about 3,000 and 30,000 nodes."""

import gc
import importlib
import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn

import gradsmith
from benchmarks.support.results import record_speedup
from gradsmith.view.renderers.explorer_server import find_web_app

NODE_COUNTS = (3_000, 30_000)
UNFOLDED_DOT_TIMEOUT_SECONDS = 30


class Layer(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(hidden_size)
        self.attention = nn.MultiheadAttention(hidden_size, 4, batch_first=True)
        self.norm2 = nn.LayerNorm(hidden_size)
        self.mlp = nn.Sequential(
            nn.Linear(hidden_size, 4 * hidden_size),
            nn.GELU(),
            nn.Linear(4 * hidden_size, hidden_size),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(x)
        x = x + self.attention(y, y, y, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(
        self, layer_count: int, hidden_size: int = 64, vocab_size: int = 1000
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, hidden_size)
        self.layers = nn.Sequential(*(Layer(hidden_size) for _ in range(layer_count)))
        self.norm = nn.LayerNorm(hidden_size)
        self.head = nn.Linear(hidden_size, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.embed(tokens))))


def make_transformer(layer_count: int) -> tuple[nn.Module, tuple[Tensor]]:
    return Transformer(layer_count), (torch.zeros(8, 128, dtype=torch.long),)


def count_nodes(layer_count: int) -> int:
    """Return the size of the joint graph of a transformer with `layer_count` layers."""
    return len(build_transformer_graphs(layer_count).joint.graph.nodes)


def measure_min_seconds(function: Callable[[], object], run_count: int = 5) -> float:
    """Return the minimum wall-clock time of `run_count` calls of `function`."""
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def compare_with_explorer(output_directory: Path, web_app: Path) -> None:
    """Time gradsmith and Model Explorer's converter on the same ExportedProgram."""
    # Skip the package's __init__, whose web dependencies the converter does not need.
    package = ModuleType("explorer_converter")
    package.__path__ = [str(web_app.parent)]
    sys.modules[package.__name__] = package
    import_submodule = partial(importlib.import_module, package=package.__name__)
    converter = import_submodule(".pytorch_exported_program_adapter_impl")
    default_settings = import_submodule(".consts").DEFAULT_SETTINGS
    utils = import_submodule(".utils")
    program = torch.export.export(*make_transformer(48))

    def run_converter() -> None:
        graphs = converter.PytorchExportedProgramAdapterImpl(
            program, default_settings
        ).convert()
        text = json.dumps(utils.convert_adapter_response(graphs))
        (output_directory / "explorer.json").write_text(text)

    gradsmith_seconds = measure_min_seconds(
        partial(gradsmith.visualize, program, output_directory / "gradsmith.json")
    )
    explorer_seconds = measure_min_seconds(run_converter)
    speedup = explorer_seconds / gradsmith_seconds
    print(
        f"ExportedProgram of {len(program.graph.nodes):,} nodes to .json: "
        f"{gradsmith_seconds:.3f} s; "
        f"Model Explorer's converter {explorer_seconds:.3f} s "
        f"({speedup:.1f}x)"
    )
    record_speedup("Exporting for viewing", "Model Explorer", speedup)


def time_unfolded_dot(graphs: gradsmith.TrainingGraphs, output_directory: Path) -> None:
    path = gradsmith.visualize(graphs, output_directory / "flat.dot", depth=99)
    command = ["dot", "-Tsvg", "-O", str(path)]
    try:
        run_dot = partial(
            subprocess.run, command, check=True, timeout=UNFOLDED_DOT_TIMEOUT_SECONDS
        )
        outcome = f"{measure_min_seconds(run_dot, run_count=1):.1f} s"
    except subprocess.TimeoutExpired:
        outcome = f"not finished in {UNFOLDED_DOT_TIMEOUT_SECONDS} s"
    print(f"Graphviz on the smaller graph, unfolded: {outcome}")


def build_transformer_graphs(layer_count: int) -> gradsmith.TrainingGraphs:
    return gradsmith.build_backward(*make_transformer(layer_count))


def measure_first_export_seconds(
    layer_count: int, output: Path, run_count: int = 3
) -> float:
    """Return the minimum time to export new graphs, including building their FX modules."""
    durations = []
    for _ in range(run_count):
        export = partial(
            gradsmith.visualize, build_transformer_graphs(layer_count), output
        )
        gc.collect()  # exclude the build's garbage from the measurement
        durations.append(measure_min_seconds(export, run_count=1))
    return min(durations)


def main() -> None:
    nodes_per_layer = count_nodes(2) - count_nodes(1)
    layer_counts = [math.ceil(nodes / nodes_per_layer) for nodes in NODE_COUNTS]
    small_node_count, large_node_count = map(count_nodes, layer_counts)
    has_dot = shutil.which("dot") is not None
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory)
        for suffix in (".json", ".svg"):
            if suffix == ".svg" and not has_dot:
                print(".svg: skipped, Graphviz is not installed")
                continue
            small_seconds, large_seconds = (
                measure_first_export_seconds(
                    layer_count, output_directory / f"graph{suffix}"
                )
                for layer_count in layer_counts
            )
            print(
                f"{suffix}: {small_node_count:,} nodes {small_seconds:.3f} s; "
                f"{large_node_count:,} nodes {large_seconds:.3f} s, "
                f"{large_seconds / small_seconds:.1f} times as long"
            )
        if web_app := find_web_app():
            compare_with_explorer(output_directory, web_app)
        if has_dot:
            time_unfolded_dot(
                build_transformer_graphs(layer_counts[0]), output_directory
            )


if __name__ == "__main__":
    main()
