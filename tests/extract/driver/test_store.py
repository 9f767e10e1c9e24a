"""Records, overwrite protection, atomic writes and locking of the output directory."""

import errno
import itertools
import os

import pytest
import torch

import gradsmith
from gradsmith.errors import GradsmithError
from gradsmith.extract import extract
from gradsmith.extract.driver import store
from tests.extract.helpers import (
    LINEAR_BODY,
    extract_training_graphs,
    run_extraction,
    snapshot_directory,
    write_sample,
)
from tests.support.corruption import CORRUPTIONS, corrupt_file


def test_signature_records_torch_and_gradsmith_versions(tmp_path):
    for graph in extract_training_graphs(tmp_path, LINEAR_BODY):
        assert graph.signature["torch_version"] == torch.__version__
        assert graph.signature["gradsmith_version"] == gradsmith.__version__


@pytest.mark.parametrize("suffix", ["json", "trace"])
@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_corrupt_record_is_not_resumed(tmp_path, kind, suffix):
    source = write_sample(tmp_path / "model", "return ((x * w[0]).tanh(),)")
    output_directory = tmp_path / "out"
    run_extraction(source, output_directory, subgraphs=["fusible"])
    expected = snapshot_directory(output_directory)
    (path,) = output_directory.glob(f".gradsmith/records/model-*.{suffix}")
    corrupt_file(path, kind)
    report = run_extraction(source, output_directory, subgraphs=["fusible"])
    assert report.resumed == len(report.sections["fusible"]) == 1
    actual, record = snapshot_directory(output_directory), path.with_suffix(
        ".json"
    ).relative_to(output_directory)
    del actual[record.as_posix()], expected[record.as_posix()]
    assert actual == expected


def test_symbolic_links_are_not_followed(tmp_path):
    source = write_sample(tmp_path / "m")
    (tmp_path / "private").write_text("private")
    (source / "extra").symlink_to(tmp_path / "private")
    run_extraction(source, tmp_path / "first")
    assert b"private" not in snapshot_directory(tmp_path / "first").values()
    for name in ("out", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/train_backward").symlink_to(tmp_path / "elsewhere")
    assert "link" in extract(source, tmp_path / "out", jobs=0).failures[0]["message"]
    assert not snapshot_directory(tmp_path / "elsewhere")


def test_user_files_are_not_overwritten(tmp_path):
    source, output_directory = write_sample(tmp_path / "m"), tmp_path / "out"
    run_extraction(source, output_directory, layout="suffix")
    (output_directory / "m_backward/model.py").write_text("# edited")
    report = extract(source, output_directory, layout="suffix", jobs=0, redo=True)
    assert "did not write" in report.failures[0]["message"]
    assert (output_directory / "m_backward/model.py").read_text() == "# edited"
    (output_directory / "extract_report.json").write_text("mine")
    with pytest.raises(GradsmithError, match="not an extraction report"):
        extract(source, output_directory, jobs=0)


def test_source_in_the_output_directory_is_not_removed(tmp_path):
    source = write_sample(tmp_path / "out/m")
    before = snapshot_directory(source)
    run_extraction(source, tmp_path / "out", layout="suffix")
    run_extraction(source, tmp_path / "out", layout="modes", redo=True)
    assert snapshot_directory(source) == before
    assert not (tmp_path / "out/m_forward").exists()


def test_full_disk_leaves_no_partial_sample(tmp_path, monkeypatch):
    source = write_sample(tmp_path / "m")
    run_extraction(source, tmp_path / "expected")
    expected = snapshot_directory(tmp_path / "expected")
    for failing_step in itertools.count():
        output_directory, step_counter = (
            tmp_path / f"out{failing_step}",
            itertools.count(),
        )

        def wrap_with_fault(
            function, step_counter=step_counter, failing_step=failing_step
        ):
            def call_or_fail(*args):
                if next(step_counter) == failing_step:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return function(*args)

            return call_or_fail

        with monkeypatch.context() as patch:
            patch.setattr(store, "_write_file", wrap_with_fault(store._write_file))
            patch.setattr(os, "rename", wrap_with_fault(os.rename))
            try:
                run_extraction(source, output_directory)
                break
            except GradsmithError as error:
                assert "no space left" in str(error)
        assert os.listdir(output_directory) == [".gradsmith"]
        run_extraction(source, output_directory)
        assert snapshot_directory(output_directory) == expected
    assert failing_step > 20


def test_concurrent_run_is_rejected(tmp_path):
    with (
        store.open_store(tmp_path / "out"),
        pytest.raises(GradsmithError, match="another run"),
    ):
        run_extraction(write_sample(tmp_path / "m"), tmp_path / "out")
