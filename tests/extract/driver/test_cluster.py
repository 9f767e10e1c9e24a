"""The loss of the only worker, or of the scheduler, of a local Dask cluster."""

import signal

import pytest

from gradsmith.errors import GradsmithError
from gradsmith.extract import extract
from gradsmith.extract.driver import cluster
from tests.extract.driver.processes import start_cluster
from tests.extract.helpers import get_outcomes, run_extraction, write_sample


@pytest.mark.parametrize(
    ("target", "signal_number", "message"),
    [
        ("worker", signal.SIGKILL, "no live worker"),
        ("worker", signal.SIGSTOP, "no live worker"),
        ("scheduler", signal.SIGKILL, "lost the scheduler"),
        ("scheduler", signal.SIGTERM, "lost the scheduler"),
        ("scheduler", signal.SIGSTOP, "lost the scheduler"),
    ],
)
def test_cluster_failure_ends_the_run_and_a_rerun_resumes(
    tmp_path, monkeypatch, target, signal_number, message
):
    write_sample(tmp_path / "in/finished")
    run_extraction(tmp_path / "in", tmp_path / "out")
    write_sample(tmp_path / "in/pending", x=[5, 3], w=[4, 3])
    submit_job = cluster._Cluster.submit_job

    with start_cluster(tmp_path, worker_count=1) as (client, scheduler, worker):
        address = client.scheduler.address
        client.close()
        process = scheduler if target == "scheduler" else worker

        def submit_and_signal(self, job):
            future = submit_job(self, job)
            monkeypatch.setattr(cluster, "_RESPONSE_TIMEOUT", 2)
            monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT", 1)
            process.send_signal(signal_number)
            return future

        monkeypatch.setattr(cluster._Cluster, "submit_job", submit_and_signal)
        with pytest.raises(GradsmithError, match=f"{message}.*same command"):
            extract(tmp_path / "in", tmp_path / "out", scheduler=address, time_limit=2)

    report = run_extraction(tmp_path / "in", tmp_path / "out")
    assert report.resumed == 1 and set(get_outcomes(report).values()) == {"extracted"}
