"""The notebook display hook.

`TrainingGraphs` renders itself through this module, so that `gradsmith.graph` does not
import `gradsmith.view`. `gradsmith/__init__.py` registers the renderer.
"""

from collections.abc import Callable

#: Maps a MIME type to the content in that type, as IPython's `_repr_mimebundle_` does.
type MimeBundle = dict[str, str]

_renderer: Callable[[object], MimeBundle]


def register_renderer(renderer: Callable[[object], MimeBundle]) -> None:
    """Set the function that `render_mime_bundle` calls."""
    global _renderer
    _renderer = renderer


def render_mime_bundle(graphs: object) -> MimeBundle:
    """Return the notebook representation of `graphs` from the registered renderer."""
    return _renderer(graphs)
