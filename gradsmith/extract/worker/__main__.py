"""The entry point of a worker process. Its argument is a socket's file descriptor."""

import gc
import os
import resource
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

#: Memory grows over thousands of jobs. A worker that grows by this factor is replaced.
_MAX_MEMORY_GROWTH_FACTOR = 2.8


def _get_peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _wait_for_parent_exit() -> None:
    """Block until the parent process exits, then terminate this process."""
    os.read(0, 1)  # Returns when the parent closes its end of the pipe.
    os._exit(1)


def serve_jobs(connection: Connection) -> None:
    """Reply to each `Job` with its `JobResult` and whether this process is reusable."""
    threading.Thread(target=_wait_for_parent_exit, daemon=True).start()
    # A job's objects stay live until it ends, so collect garbage only between jobs.
    gc.disable()
    import torch

    from gradsmith import internals
    from gradsmith.extract.format.discovery import parse_function_location
    from gradsmith.extract.worker.pipeline import run_job

    def get_global_state() -> tuple[Any, ...]:
        return (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_default_device(),
            internals.dispatch.is_any_autocast_enabled(),
            internals.autograd.is_in_function_transform(),
        )

    gc.freeze()
    initial_state, initial_memory = get_global_state(), _get_peak_memory()
    connection.send("ready")
    job_count = 0
    while True:
        job = connection.recv()
        result = run_job(job)
        # A user's module can change any global state, and can be edited between jobs.
        is_state_unchanged = (
            get_global_state() == initial_state
            and not parse_function_location(job.location)
        )
        exceeds_memory_limit = (
            _get_peak_memory() > _MAX_MEMORY_GROWTH_FACTOR * initial_memory
            and not job.options.verify
        )
        connection.send((result, is_state_unchanged and not exceeds_memory_limit))
        del job, result
        job_count += 1
        gc.collect(0 if job_count % 100 else 2)


if __name__ == "__main__":
    serve_jobs(Connection(int(sys.argv[1])))
