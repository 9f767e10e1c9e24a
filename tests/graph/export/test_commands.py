"""`gradsmith export`, and the commands that take the files that it writes."""

import pytest
import torch
from torch.testing import assert_close

import gradsmith
from gradsmith.cli import main
from tests.graph.loading.test_loader import assert_same_step


def run_command(*arguments):
    return main(list(map(str, arguments)))


def make_block():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))


@pytest.fixture
def saved_path(tmp_path):
    program = torch.export.export(make_block(), (torch.ones(3, 4),))
    torch.export.save(program, tmp_path / "plain.pt2")
    assert (
        run_command("export", tmp_path / "plain.pt2", "-o", tmp_path / "saved.pt2") == 0
    )
    return tmp_path / "saved.pt2"


def test_exported_program_is_exported(saved_path):
    assert_same_step(
        gradsmith.load(saved_path).module(), make_block(), (torch.randn(3, 4),)
    )


def test_op_is_exported(tmp_path):
    assert run_command("export", "aten.tanh", "-o", tmp_path / "tanh.pt2") == 0
    x = torch.randn(3, 4, requires_grad=True)
    gradsmith.load(tmp_path / "tanh.pt2").module()(x).sum().backward()
    assert_close(x.grad, 1 - x.detach().tanh() ** 2)


def test_saved_file_is_viewed_and_extracted(saved_path, tmp_path):
    assert run_command("view", saved_path, "-o", tmp_path / "graphs.txt") == 0
    assert "native_batch_norm_backward" in (tmp_path / "graphs.txt").read_text()
    assert run_command("extract", saved_path, "-o", tmp_path / "data", "--strict") == 0
    sources = [path.read_text() for path in (tmp_path / "data").rglob("model.py")]
    assert any("native_batch_norm_backward" in source for source in sources)


def test_unknown_suffix_is_refused(capsys, tmp_path):
    assert run_command("export", "aten.tanh", "-o", tmp_path / "tanh.pb") == 1
    assert "must end in .pt2 or .onnx" in capsys.readouterr().err
