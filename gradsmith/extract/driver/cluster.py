"""Runs jobs on a Dask cluster, and detects the loss of its scheduler or its workers."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from gradsmith.errors import GradsmithError
from gradsmith.extract.driver.process_pool import WorkerPool, run_isolated
from gradsmith.extract.format.jobs import Job, JobResult

if TYPE_CHECKING:
    from distributed import Client

#: The three durations are in seconds.
_CONNECT_TIMEOUT = 10.0
#: The timeout of a request to the scheduler, and the minimum heartbeat timeout.
_RESPONSE_TIMEOUT = 30.0
POLL_INTERVAL = 1.0


class ClusterError(GradsmithError):
    """A cluster failure that is not attributable to a sample."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. The samples written so far are complete; run the same command "
            "to resume"
        )


class _Cluster:
    def __init__(self, client: Client, address: str, timeout_seconds: float) -> None:
        self.client, self.address, self.timeout_seconds = (
            client,
            address,
            timeout_seconds,
        )
        self.executor = client.get_executor(pure=False)
        self.scheduler_id: str | None = None
        self.thread_count = 0
        #: The time of each worker's last heartbeat, on the scheduler's clock.
        self.heartbeats: dict[str, float] = {}
        self.last_heartbeat_time = self.last_poll_time = time.monotonic()
        self._poll_scheduler()

    def submit_job(self, job: Job) -> Future[JobResult]:
        with self._detect_scheduler_loss():
            future: Future[JobResult] = self.executor.submit(
                run_isolated, job, self.timeout_seconds
            )
        return future

    def get_thread_count(self) -> int:
        """Return the worker thread count, at least 1.

        Raise `ClusterError` on failure.
        """
        if time.monotonic() - self.last_poll_time >= POLL_INTERVAL:
            self._poll_scheduler()
        return max(1, self.thread_count)

    def _poll_scheduler(self) -> None:
        with self._detect_scheduler_loss():
            if (scheduler := self.client.scheduler) is None:
                raise ConnectionError("the client was closed")
            identity = self.client.sync(
                scheduler.identity, n_workers=-1, callback_timeout=_RESPONSE_TIMEOUT
            )
            if self.scheduler_id not in (None, identity["id"]):
                raise ConnectionError("it was restarted")
        self.scheduler_id, self.last_poll_time = identity["id"], time.monotonic()
        workers = identity["workers"]
        self.thread_count = sum(worker["nthreads"] for worker in workers.values())
        # The scheduler keeps listing an unresponsive worker for minutes.
        heartbeats = {name: worker["last_seen"] for name, worker in workers.items()}
        if heartbeats.items() - self.heartbeats.items():
            self.last_heartbeat_time = self.last_poll_time
        self.heartbeats = heartbeats
        timeout = max(self.timeout_seconds, _RESPONSE_TIMEOUT if workers else 0)
        if self.last_poll_time - self.last_heartbeat_time > timeout:
            raise ClusterError(
                f"the scheduler at {self.address} has had no live worker for "
                f"{timeout:g} s (--time-limit)"
            )

    @contextmanager
    def _detect_scheduler_loss(self) -> Iterator[None]:
        from distributed.client import ClosedClientError

        try:
            if self.client.status != "running":
                raise ConnectionError("the connection was closed")
            yield
        except (OSError, ClosedClientError) as error:
            raise ClusterError(
                f"lost the scheduler at {self.address}: {error}"
            ) from None


@contextmanager
def open_dask_pool(address: str, timeout_seconds: float) -> Iterator[WorkerPool]:
    """Yield a pool on the Dask scheduler at `address`, with a timeout for each job."""
    try:
        from distributed import Client
    except ImportError:
        raise GradsmithError(
            "--scheduler requires Dask: pip install distributed"
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise GradsmithError(
            f"cannot connect to a Dask scheduler at {address}: {error}"
        ) from None
    try:
        cluster = _Cluster(client, address, timeout_seconds)
        if not cluster.thread_count:
            print(f"waiting for a worker to join {address}", file=sys.stderr)
        yield WorkerPool(cluster.submit_job, cluster.get_thread_count)
    finally:
        with suppress(OSError):  # A lost scheduler cannot acknowledge this.
            client.close(timeout=_CONNECT_TIMEOUT)
