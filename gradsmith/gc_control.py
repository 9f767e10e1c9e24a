"""Context managers that limit the time spent in the cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATION_THRESHOLD = 2_000_000


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the collector during work that allocates many objects and few cycles.

    A full collection traverses every live object, so its total cost is superlinear.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def throttle_gc() -> Iterator[None]:
    """Collect only every `_ALLOCATION_THRESHOLD` allocations.

    Unlike `pause_gc`, this bounds the garbage of work whose input can be very large.
    """
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
        if not gc.get_freeze_count():
            # Move all objects to the oldest generation, which young collections skip.
            gc.freeze()
            gc.unfreeze()
