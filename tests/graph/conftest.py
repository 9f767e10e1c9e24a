from unittest import mock

import pytest

from gradsmith.graph.runtime import dispatcher


@pytest.fixture
def count_traces():
    """Return a function that gives the number of traces that `module()` has made."""
    with mock.patch.object(
        dispatcher, "capture_model", wraps=dispatcher.capture_model
    ) as capture:
        yield lambda: capture.call_count
