"""Mining and deduplication of subgraphs."""

import gc
import json
import subprocess
import sys

import pytest

from gradsmith.extract.analysis.subgraphs import SUBGRAPH_KINDS, mine_subgraphs
from gradsmith.extract.format.jobs import ExtractionOptions, Job
from gradsmith.extract.format.program import Program
from gradsmith.extract.format.sample_files import read_sample_files
from gradsmith.extract.worker.pipeline import run_job
from tests.extract.helpers import (
    ROLES,
    StandaloneSample,
    make_integer_meta,
    run_extraction,
    snapshot_directory,
    write_sample,
)

REPEATED_BLOCKS_BODY = "x = torch.mm(x, w).sin().mul(2).add(x)\n" * 3 + "return (x,)"


def read_subgraph_sources(output_directory, entry):
    directory = output_directory / entry["folders"][ROLES[0]]
    return json.loads((directory / "subgraph_sources.json").read_text())


@pytest.mark.parametrize("layout", ["modes", "suffix"])
def test_typical_subgraphs_keep_distinct_shapes_and_all_sources(tmp_path, layout):
    for name, row_count in (("a", 2), ("b", 2), ("c", 5)):
        write_sample(
            tmp_path / "in" / name, REPEATED_BLOCKS_BODY, x=[row_count, 3], w=[3, 3]
        )
    output_directory = tmp_path / "out"
    entries = run_extraction(
        tmp_path / "in", output_directory, subgraphs=["typical"], layout=layout
    ).sections["typical"]
    blocks = [[0, 4], [4, 8], [8, 12]]
    actual = sorted(
        (read_subgraph_sources(output_directory, entry) for entry in entries), key=len
    )
    assert actual == [{"c": blocks}, {"a": blocks, "b": blocks}]
    for entry in entries:
        for directory in entry["folders"].values():
            assert (
                directory.startswith("typical/")
                and StandaloneSample(output_directory / directory).run()
            )


COUNT_CYCLES_SCRIPT = """
import gc, sys
from gradsmith.extract.format.program import Program
from gradsmith.extract.analysis.subgraphs import SUBGRAPH_KINDS, mine_subgraphs

trace = sys.stdin.buffer.read()
gc.disable()
for _ in range(2):  # The first run may import.
    gc.collect()
    mine_subgraphs(["a", "b"], lambda _: Program.from_json(trace), SUBGRAPH_KINDS, (4, 64))
print(gc.collect())
"""


def test_mining_pauses_gc_and_creates_no_reference_cycles(tmp_path):
    """Collections would make mining superlinear. Without them, a cycle would leak."""
    source = write_sample(tmp_path / "a", REPEATED_BLOCKS_BODY, x=[2, 3], w=[3, 3])
    trace = run_job(
        Job(str(source), read_sample_files(source), ExtractionOptions(), True)
    ).trace

    def load_program(name):
        assert not gc.isenabled()
        return Program.from_json(trace)

    actual = mine_subgraphs(["a", "b"], load_program, SUBGRAPH_KINDS, (4, 64))
    assert all(actual.values()) and gc.isenabled()

    # Use a new process, because other tests leave threads and garbage.
    command = [sys.executable, "-c", COUNT_CYCLES_SCRIPT]
    assert subprocess.check_output(command, input=trace).split() == [b"0"]


def test_subgraphs_accumulate_across_runs(tmp_path):
    first_source = write_sample(
        tmp_path / "in/a", REPEATED_BLOCKS_BODY, x=[2, 3], w=[3, 3]
    )
    second_source = write_sample(
        tmp_path / "in/b",
        REPEATED_BLOCKS_BODY.replace("add(x)", "add(x).cos()"),
        x=[2, 3],
        w=[3, 3],
    )
    options = {"subgraphs": ["typical", "fusible"]}
    run_extraction(first_source, tmp_path / "out", subgraph_sizes=(2, 2), **options)
    run_extraction(second_source, tmp_path / "out", **options)
    run_extraction(tmp_path / "in", tmp_path / "expected", **options)
    for kind in options["subgraphs"]:
        assert snapshot_directory(tmp_path / "out" / kind) == snapshot_directory(
            tmp_path / "expected" / kind
        )


def test_subgraph_preserves_strides_and_index_bounds(tmp_path):
    ids = make_integer_meta([3], min_val=0, max_val=900)
    for op, bounded_indices in (
        ("cos", "a.clamp(1, 1), b % 2"),
        ("sin", "a % 2, b.clamp(1, 1)"),
    ):
        body = f"""
            a, b = {bounded_indices}
            y = x.transpose(0, 1).{op}()
            return (y.transpose(0, 1).view(-1).exp() * table[a + b].view(-1),)
        """
        write_sample(tmp_path / "in" / op, body, x=[2, 3], table=[3, 2], a=ids, b=ids)
    report = run_extraction(tmp_path / "in", tmp_path / "out", subgraphs=["typical"])
    (entry,) = report.sections["typical"]
    original = StandaloneSample(tmp_path / "out" / entry["folders"][ROLES[0]])
    assert "contiguous" in original.code and "index" in original.code
    assert all(original.run()[0].shape == (6,) for _ in range(20))
