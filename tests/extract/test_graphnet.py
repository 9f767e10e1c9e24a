"""Slow tests against a checkout of PaddlePaddle/GraphNet. Run `make test-graphnet`."""

import os
import random
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from gradsmith.extract import extract
from gradsmith.extract.format.tensor_meta import parse_metas
from tests.extract.helpers import ROLES, StandaloneSample, snapshot_directory

pytestmark = pytest.mark.skipif(
    "GRAPHNET" not in os.environ, reason="GRAPHNET is not set"
)
CHECKOUT = Path(os.environ.get("GRAPHNET", "")).resolve()
MAX_INPUT_NUMEL = 80_000_000
MAX_IMAGE_NUMEL = 3 * 640 * 640


def is_small_sample(sample):
    metas = parse_metas((sample / "weight_meta.py").read_bytes(), "")
    image_numels = [meta.numel for meta in metas if meta.shape[:2] == (1, 3)]
    return (
        sum(meta.numel for meta in metas) < MAX_INPUT_NUMEL
        and sum(image_numels) <= MAX_IMAGE_NUMEL
    )


def select_samples(count):
    """Return `count` seeded small samples, taken round-robin from the collections."""
    collections = defaultdict(list)
    for path in sorted(CHECKOUT.glob("samples/**/weight_meta.py")):
        collections[path.relative_to(CHECKOUT).parts[1]].append(path.parent)
    shuffled = [
        random.Random(0).sample(samples, len(samples))
        for samples in collections.values()
    ]
    iterators, selected = [filter(is_small_sample, samples) for samples in shuffled], []
    while len(selected) < count:
        selected += filter(None, (next(iterator, None) for iterator in iterators))
    return selected[:count]


def extract_all(sources, output_directory, **options):
    report = extract(sources, output_directory, strict=True, **options)
    assert not report.failures, report.table()
    return report


def extract_graph_directories(output_directory, count):
    entries = extract_all(select_samples(count), output_directory).sections["models"]
    return [
        output_directory / entry["folders"][role]
        for entry in entries
        if "folders" in entry
        for role in ROLES[1:]
    ]


def test_every_complete_sample_is_extracted(tmp_path):
    report = extract(CHECKOUT / "samples", tmp_path, strict=True, jobs=os.cpu_count())
    shutil.rmtree(tmp_path)
    unexpected_failures = [
        entry
        for entry in report.failures
        if Path(entry["source"], "weight_meta.py").exists()
    ]
    assert not unexpected_failures


def test_samples_match_eager_autograd(tmp_path):
    extract_all(select_samples(100), tmp_path, verify=True)


def test_graphnet_loader_runs_extracted_graphs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    from graph_net.torch.fx_graph_module_util import get_torch_module_and_inputs

    directories = extract_graph_directories(tmp_path, 20)
    assert len(directories) >= 20
    for directory in directories:
        module, inputs = get_torch_module_and_inputs(
            str(directory), use_dummy_inputs=False
        )
        assert len(module(*inputs)) == len(
            StandaloneSample(directory).signature["outputs"]
        )


def test_graphnet_validator_accepts_extracted_graphs(tmp_path):
    directories = extract_graph_directories(tmp_path / "out", 20)
    directories.sort(key=lambda directory: (directory / "model.py").stat().st_size)
    environment = os.environ | {
        "PYTHONPATH": str(CHECKOUT),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    for role in ROLES[1:]:
        for directory in [path for path in directories if path.name.endswith(role)][:3]:
            command = [
                sys.executable,
                "-m",
                "graph_net.torch.validate",
                "--model-path",
                directory,
            ]
            subprocess.run(command, env=environment, cwd=tmp_path, check=True)


def count_inductor_kernels(directory):
    """Return the number of Inductor's nodes after fusion, including library calls."""
    from torch._inductor import config

    counts = []

    def record_node_count(nodes):
        counts.append(len(nodes))
        return nodes

    graph = StandaloneSample(directory)
    torch.compiler.reset()
    with (
        config.patch(
            _post_fusion_custom_pass=record_node_count, force_disable_caches=True
        ),
        torch.no_grad(),
    ):
        torch.compile(graph.module, fullgraph=True, dynamic=False)(
            **graph.make_inputs()
        )
    return sum(counts)


def test_inductor_compiles_a_fusible_region_to_one_kernel(tmp_path):
    report = extract_all(select_samples(100), tmp_path, subgraphs=["fusible"])
    entries = [entry for entry in report.sections["fusible"] if "folders" in entry]
    selected = random.Random(0).sample(entries, 30)
    counts = {
        entry["name"]: count_inductor_kernels(tmp_path / entry["folders"][ROLES[0]])
        for entry in selected
    }
    print(counts)
    assert list(counts.values()).count(1) >= 27


def test_randomly_killed_runs_resume_to_identical_files(tmp_path):
    psutil = pytest.importorskip("psutil")
    command = [sys.executable, "-m", "gradsmith", "extract", *select_samples(12), "-j2"]
    command += ["--subgraphs", "typical,fusible", "-o"]
    subprocess.run([*command, tmp_path / "expected"], check=True)
    rng, records = random.Random(0), tmp_path / "out/.gradsmith/records"
    for _ in range(12):
        target_record_count = len(list(records.glob("*"))) + rng.randint(1, 12)
        with subprocess.Popen([*command, tmp_path / "out"]) as process:
            while (
                process.poll() is None
                and len(list(records.glob("*"))) < target_record_count
            ):
                time.sleep(0.002)
            if process.poll() is None:
                if rng.random() < 0.5:
                    for worker in psutil.Process(process.pid).children()[:1]:
                        worker.kill()
                    time.sleep(rng.random() / 2)
                process.kill()
    subprocess.run([*command, tmp_path / "out"], check=True)
    assert snapshot_directory(tmp_path / "out") == snapshot_directory(
        tmp_path / "expected"
    )
