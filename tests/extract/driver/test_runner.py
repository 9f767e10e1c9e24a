"""Output layouts, resumption and error handling of an extraction run."""

import os
import shutil

import pytest

from gradsmith.cli import main
from gradsmith.extract import extract
from tests.extract.helpers import (
    get_outcomes,
    run_extraction,
    snapshot_directory,
    write_sample,
)


def list_sample_directories(output_directory):
    markers = output_directory.rglob("graph_net.json")
    return sorted(
        path.parent.relative_to(output_directory).as_posix() for path in markers
    )


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (
            "modes",
            [
                "eval_forward/zoo/m",
                "train_backward/zoo/m/m_train_backward",
                "train_forward/zoo/m/m_train_forward",
            ],
        ),
        ("suffix", ["m", "m_backward", "m_forward"]),
    ],
)
def test_layout_includes_a_copy_of_the_original(tmp_path, layout, expected):
    source = write_sample(tmp_path / "in/zoo/m")
    (source / "notes").mkdir()
    (source / "notes/licence").write_bytes(b"\xff\r\n")
    run_extraction(tmp_path / "in", tmp_path / "out", layout=layout)
    assert list_sample_directories(tmp_path / "out") == expected
    assert snapshot_directory(tmp_path / "out" / expected[0]) == snapshot_directory(
        source
    )


def test_conflicting_output_directory_fails_the_sample(tmp_path):
    for name in ("m", "m_forward", "typical"):
        write_sample(tmp_path / "in" / name)
    report = extract(tmp_path / "in", tmp_path / "out", layout="suffix", jobs=0)
    assert get_outcomes(report) == {
        "m": "extracted",
        "m_forward": "failed",
        "typical": "failed",
    }


def test_resume_reruns_only_changed_samples(tmp_path):
    source, output_directory = tmp_path / "in", tmp_path / "in/out"
    for name in "abc":
        write_sample(source / name)
    run_extraction(source, output_directory, verify=False)
    assert (
        run_extraction(source, output_directory).resumed == 0
    )  # The first run did not verify.
    write_sample(source / "a", "return (x.sin() @ w.t(),)")
    shutil.rmtree(output_directory / "train_forward/b")
    assert run_extraction(source, output_directory).resumed == 1
    run_extraction([source / name for name in "abc"], tmp_path / "fresh")
    assert snapshot_directory(output_directory) == snapshot_directory(
        tmp_path / "fresh"
    )


def test_different_options_or_source_require_redo(tmp_path):
    first_source, output_directory = write_sample(tmp_path / "a/m"), tmp_path / "out"
    second_source = write_sample(tmp_path / "b/m", "return (x.exp(),)")
    run_extraction(first_source, output_directory)
    before = snapshot_directory(output_directory / "train_forward")
    for source, options in ((first_source, {"training": True}), (second_source, {})):
        assert (
            "--redo"
            in extract(source, output_directory, jobs=0, **options).failures[0][
                "message"
            ]
        )
    assert snapshot_directory(output_directory / "train_forward") == before
    run_extraction(second_source, output_directory, redo=True)
    assert snapshot_directory(output_directory / "train_forward") != before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.py", "class GraphModule(:", "model.py, line 1"),
        ("model.py", "", "no class GraphModule"),
        ("model.py", "raise SystemExit(0)", "model.py:1: SystemExit"),
        ("weight_meta.py", "", "does not describe `x`"),
        ("graph_net.json", '{"framework": "paddle"}', "for paddle"),
    ],
)
def test_invalid_sample_does_not_affect_other_samples(
    tmp_path, capsys, name, content, message
):
    (write_sample(tmp_path / "in/bad") / name).write_text(content)
    write_sample(tmp_path / "in/good")
    assert (
        main(["extract", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "-j0"]) == 1
    )
    assert message in capsys.readouterr().out
    assert os.listdir(tmp_path / "out/eval_forward") == ["good"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "does not exist"),
        (["empty"], "contains no sample"),
        (["m/model.py"], "is a Python file"),
        (["m", "-o", "m/out"], "inside the sample"),
        (["m", "--subgraphs", "typical,usual"], "`usual` is not one of"),
        (["m", "--time-limit", "0"], "time_limit must be positive"),
        (["m", "--subgraph-sizes", "9", "3"], "1 <= minimum <= maximum, got (9, 3)"),
    ],
)
def test_invalid_arguments_write_no_files(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    write_sample(tmp_path / "m")
    (tmp_path / "empty").mkdir()
    before = snapshot_directory(tmp_path)
    assert main(["extract", "-o", "out", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert snapshot_directory(tmp_path) == before
