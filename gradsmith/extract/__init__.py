"""Extracts the training graphs of models into a data set in GraphNet's sample format.

The layers, lowest first, are format, analysis, frontend, worker and driver.
`load_sample` is imported on first access, so that the driver process does not import
torch.
"""

from typing import TYPE_CHECKING, Any

from gradsmith.extract.driver.report import ExtractionReport as ExtractionReport
from gradsmith.extract.driver.runner import extract as extract
from gradsmith.extract.format.discovery import (
    is_sample_directory as is_sample_directory,
)

if TYPE_CHECKING:
    from gradsmith.extract.frontend.sample_loader import load_sample as load_sample


def __getattr__(name: str) -> Any:
    if name != "load_sample":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gradsmith.extract.frontend.sample_loader import load_sample

    return load_sample
