"""Crashes, timeouts and resumption with worker processes and a local Dask cluster."""

from gradsmith.extract import extract
from tests.extract.driver.processes import TIMEOUT, start_cluster, start_module
from tests.extract.helpers import (
    LINEAR_BODY,
    get_outcomes,
    run_extraction,
    snapshot_directory,
    write_sample,
)

KILL_TEMPLATE = "import os\nprint('final log line', flush=True)\nos.kill(os.{}(), 9)\n"


def make_one_shot_body(flag_file, statements):
    """Return a body that, if `flag_file` exists, deletes it and runs `statements`."""
    lines = [
        f"import os\nif os.path.exists({str(flag_file)!r}):",
        f"os.remove({str(flag_file)!r})",
    ]
    return "\n    ".join([*lines, *statements.splitlines()]) + f"\n{LINEAR_BODY}"


def test_worker_crash_fails_one_sample_and_resume_retries_it(tmp_path):
    flag_file = tmp_path / "flag"
    write_sample(
        tmp_path / "in/a", make_one_shot_body(flag_file, KILL_TEMPLATE.format("getpid"))
    )
    write_sample(tmp_path / "in/b")
    run_extraction(tmp_path / "in", tmp_path / "expected", verify=False)
    flag_file.touch()
    report = extract(tmp_path / "in", tmp_path / "out", jobs=2, strict=True)
    assert get_outcomes(report) == {"a": "crashed", "b": "extracted"}
    assert "final log line" in report.failures[0]["message"]
    assert run_extraction(tmp_path / "in", tmp_path / "out", verify=False).resumed == 1
    assert snapshot_directory(tmp_path / "out") == snapshot_directory(
        tmp_path / "expected"
    )


def test_hanging_sample_times_out(tmp_path):
    source = write_sample(tmp_path / "m", "import time\ntime.sleep(1000)")
    assert get_outcomes(extract(source, tmp_path / "out", time_limit=0.2)) == {
        "m": "timed out"
    }


def test_killed_run_resumes_to_identical_files(tmp_path):
    flag_file = tmp_path / "flag"
    for name in "abce":
        write_sample(tmp_path / "in" / name)
    write_sample(
        tmp_path / "in/d",
        make_one_shot_body(flag_file, KILL_TEMPLATE.format("getppid")),
    )
    options = {
        "verify": False,
        "strict": False,
        "subgraphs": ["typical"],
        "subgraph_sizes": (2, 9),
    }
    run_extraction(tmp_path / "in", tmp_path / "expected", **options)
    flag_file.touch()
    with start_module(
        "gradsmith", "extract", tmp_path / "in", "-o", tmp_path / "out"
    ) as process:
        assert process.wait(TIMEOUT) == -9
    run_extraction(tmp_path / "in", tmp_path / "out", **options)
    assert snapshot_directory(tmp_path / "out") == snapshot_directory(
        tmp_path / "expected"
    )


def test_dask_cluster_output_matches_local_output(tmp_path):
    for row_count in range(1, 7):
        write_sample(tmp_path / f"in/m{row_count}", x=[row_count, 3], w=[4, 3])
    run_extraction(tmp_path / "in", tmp_path / "local")
    with start_cluster(tmp_path, worker_count=2) as (client, *_):
        run_extraction(
            tmp_path / "in", tmp_path / "cluster", scheduler=client.scheduler.address
        )
        job_counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert sum(job_counts.values()) == 6 and min(job_counts.values()) > 0
    assert snapshot_directory(tmp_path / "cluster") == snapshot_directory(
        tmp_path / "local"
    )
