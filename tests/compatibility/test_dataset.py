"""A data set that commit ca6977e extracted loads, displays and resumes."""

import pytest
import torch
from torch.testing import assert_close

from gradsmith.cli import main
from gradsmith.extract import load_sample
from tests.extract.helpers import (
    StandaloneSample,
    load_training_graphs,
    run_extraction,
    snapshot_directory,
    write_sample,
)


@pytest.fixture
def dataset(copy_fixture):
    return copy_fixture("dataset")


def test_every_sample_loads_and_runs_on_meta_tensors(dataset):
    directories = [path.parent for path in dataset.rglob("graph_net.json")]
    assert len(directories) == 6
    for directory in directories:
        sample = load_sample(directory)
        actual, expected = (
            sample.module(*sample.args),
            StandaloneSample(directory).run(),
        )
        assert [x.shape for x in actual] == [x.shape for x in expected]


def test_view_displays_the_forward_and_backward_graph(dataset, tmp_path):
    sample = dataset / "train_forward/dense/dense_train_forward"
    assert main(["view", str(sample), "-o", str(tmp_path / "graph.txt")]) == 0
    listing = (tmp_path / "graph.txt").read_text()
    assert "aten.sigmoid" in listing and "aten.tanh_backward" in listing


def test_extraction_resumes_and_adds_samples(dataset, copy_fixture):
    sources, before = copy_fixture("sources"), snapshot_directory(dataset)
    write_sample(sources / "added")
    report = run_extraction(sources, dataset)
    assert report.resumed == 1 and report.counts()["models"]["extracted"] == 2
    after = snapshot_directory(dataset)
    assert {name for name in before if after[name] != before[name]} == {
        "extract_report.json"
    }

    forward, backward = load_training_graphs(dataset, report.sections["models"][1])
    inputs = {name: x.requires_grad_() for name, x in forward.make_inputs().items()}
    output, *saved = forward.run(**inputs)
    (expected,) = StandaloneSample(sources / "dense").run(**inputs)
    tangent = torch.randn_like(expected)
    assert_close(output, expected)
    assert_close(
        backward.module(*saved, tangent),
        torch.autograd.grad(expected, list(inputs.values()), tangent),
    )


def test_redo_replaces_released_samples(dataset, copy_fixture):
    report = run_extraction(
        copy_fixture("sources"), dataset, redo=True, subgraphs=["fusible"]
    )
    assert report.resumed == 0 and report.counts()["fusible"]["extracted"] == 1
