"""Runs jobs in child processes, so that a crash or a timeout fails only one sample."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from gradsmith.extract.format.jobs import CRASHED, TIMED_OUT, Job, JobResult
from gradsmith.gc_control import pause_gc

_LOG_TAIL_BYTES = 300
_thread_state = threading.local()


class WorkerPool(NamedTuple):
    submit: Callable[[Job], Future[JobResult]]
    #: Returns the number of concurrent jobs. Raises if the pool has failed.
    get_size: Callable[[], int]


class Worker:
    """A child process that starts on first use, and exits when its parent does."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self.process: subprocess.Popen[bytes] | None = None
        self.is_terminated = False

    def run(self, job: Job, timeout_seconds: float) -> JobResult:
        """Run `job`.

        A timeout or a crash stops the process and is returned as the outcome.
        """
        try:
            if self.process is None or self.process.poll() is not None:
                self._start_process()
            self.log.truncate(0)
            self.connection.send(job)
            if not self.connection.poll(timeout_seconds):
                self.stop()
                return JobResult(
                    TIMED_OUT, f"exceeded the time limit of {timeout_seconds:g} s"
                )
            reply: tuple[JobResult, bool] = self.connection.recv()
        except (EOFError, ConnectionError):
            return JobResult(CRASHED, self._collect_exit_reason())
        result, is_reusable = reply
        if not is_reusable:
            self.stop()
        return result

    def _start_process(self) -> None:
        self.stop()
        parent_socket, child_socket = socket.socketpair()
        self.connection = Connection(parent_socket.detach())
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed by `stop`)
        environment = {"OMP_NUM_THREADS": str(self.thread_count), **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        with child_socket:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-Pm",
                    "gradsmith.extract.worker",
                    str(child_socket.fileno()),
                ],
                stdin=subprocess.PIPE,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[child_socket.fileno()],
                env=environment,
                start_new_session=True,
            )
        if self.is_terminated:
            self.terminate()
        self.connection.recv()  # Wait for startup, which the job's timeout excludes.

    def _collect_exit_reason(self) -> str:
        """Stop the failed process.

        Return its exit status and the last line of its log.
        """
        assert self.process is not None
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        status = self.process.returncode or 0
        self.stop()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return ": ".join([f"the worker process exited ({cause})", *lines[-1:]])

    def terminate(self) -> None:
        """Kill the process to abort the current job. This method is thread-safe."""
        self.is_terminated = True
        if process := self.process:
            process.kill()

    def stop(self) -> None:
        if self.process is not None:
            with self.process, self.connection, self.log:
                self.process.kill()
            self.process = None


def run_isolated(job: Job, timeout_seconds: float) -> JobResult:
    """Run `job` in the calling thread's worker process."""
    if not hasattr(_thread_state, "worker"):
        _thread_state.worker = Worker(thread_count=1)
    result: JobResult = _thread_state.worker.run(job, timeout_seconds)
    return result


@contextmanager
def open_local_pool(worker_count: int, timeout_seconds: float) -> Iterator[WorkerPool]:
    """Yield a pool of `worker_count` processes, and kill them on exit."""
    workers = [
        Worker(max(1, (os.cpu_count() or 1) // worker_count))
        for _ in range(worker_count)
    ]
    unassigned_workers = list(workers)

    def bind_worker() -> None:
        _thread_state.worker = unassigned_workers.pop()

    executor = ThreadPoolExecutor(worker_count, initializer=bind_worker)
    try:
        yield WorkerPool(
            lambda job: executor.submit(run_isolated, job, timeout_seconds),
            lambda: worker_count,
        )
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.terminate()
        executor.shutdown()
        for worker in workers:
            worker.stop()


@contextmanager
def open_inline_pool() -> Iterator[WorkerPool]:
    """Yield a pool that runs jobs synchronously in this process, without a timeout."""
    from gradsmith.extract.worker.pipeline import run_job

    def submit_job(job: Job) -> Future[JobResult]:
        future: Future[JobResult] = Future()
        with pause_gc():  # a job's objects stay live until it ends
            future.set_result(run_job(job))
        return future

    yield WorkerPool(submit_job, lambda: 1)
