"""Write an op and its gradient once, in YAML.

The public names are imported lazily, so that the generator starts without torch and
runs even if the generated code is invalid or missing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gradsmith import display
from gradsmith.version import __version__ as __version__

if TYPE_CHECKING:
    from gradsmith.errors import GradsmithError as GradsmithError
    from gradsmith.graph import TrainingGraphs as TrainingGraphs
    from gradsmith.graph import build_backward as build_backward
    from gradsmith.graph.loading.loader import load as load
    from gradsmith.graph.step.train_step import TrainStep as TrainStep
    from gradsmith.graph.step.train_step import build_train_step as build_train_step
    from gradsmith.view import visualize as visualize
    from gradsmith.view import visualize_graph as visualize_graph

_DEFINING_MODULES = {
    "GradsmithError": "gradsmith.errors",
    "TrainingGraphs": "gradsmith.graph",
    "build_backward": "gradsmith.graph",
    "load": "gradsmith.graph.loading.loader",
    "TrainStep": "gradsmith.graph.step.train_step",
    "build_train_step": "gradsmith.graph.step.train_step",
    "visualize": "gradsmith.view",
    "visualize_graph": "gradsmith.view",
}

__all__ = list(_DEFINING_MODULES)


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("gradsmith.ops")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'gradsmith' has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINING_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_DEFINING_MODULES, "ops"})


def _render_mime_bundle(graphs: object) -> display.MimeBundle:
    """Render `graphs` for a notebook. `gradsmith.view` is imported on the first call."""
    from gradsmith.view import render_mime_bundle

    return render_mime_bundle(graphs)


display.register_renderer(_render_mime_bundle)
