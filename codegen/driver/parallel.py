"""A parallel map over forked processes, for functions that cannot be pickled."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

_MAX_WORKER_COUNT = 8

#: In a worker process: maps the index of a batch to its result.
_process_batch: Callable[[int], Any]


def map_in_parallel[T, R](
    function: Callable[[Sequence[T]], R], items: Sequence[T], max_workers: int
) -> list[R]:
    """Split `items` into one batch per worker, and return `function` of each batch.

    The workers inherit `function` and `items`, so only the results must be picklable.
    """
    worker_count = min(_get_worker_limit(), len(items), max_workers)
    if worker_count < 2:
        return [function(items)]

    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    with ProcessPoolExecutor(
        worker_count,
        get_context("fork"),
        initializer=_initialize_worker,
        initargs=(lambda index: function(items[index::worker_count]),),
    ) as executor:
        try:
            return list(executor.map(_run_batch, range(worker_count)))
        except BaseException:
            executor.kill_workers()
            raise


def _get_worker_limit() -> int:
    # Forking is unsafe in a process with other threads, such as those of torch.
    if sys.platform != "linux" or len(os.listdir("/proc/self/task")) > 1:
        return 1
    return min(len(os.sched_getaffinity(0)), _MAX_WORKER_COUNT)


def _initialize_worker(process_batch: Callable[[int], Any]) -> None:
    global _process_batch
    _process_batch = process_batch
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Without this, the workers of a killed parent wait on its queue forever."""
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _run_batch(index: int) -> Any:
    return _process_batch(index)
