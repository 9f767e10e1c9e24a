"""Serves Model Explorer's web app and one diagram on the loopback interface.

Model Explorer's own server queries PyPI for updates, probes ports and serves any file
by path. The web app needs none of that, so the package is located but never imported.
"""

import importlib.util
import json
import mimetypes
import re
import secrets
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, override
from urllib.parse import quote

from gradsmith.errors import GradsmithError
from gradsmith.view.diagram import Graph
from gradsmith.view.renderers.explorer_json import (
    build_saved_bytes_overlay,
    render_json,
)

INSTALL_COMMAND = "pip install --no-deps ai-edge-model-explorer==0.1.34"
_HOST = "127.0.0.1"
# The page references fonts on other hosts. This policy blocks every external request.
_CONTENT_SECURITY_POLICY = (
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:"
)
_JSON_ADAPTER = {
    "id": "builtin_json",
    "type": "adapter",
    "name": "JSON",
    "fileExts": ["json"],
}
# Initializes the settings in localStorage on the first visit, because Model Explorer's
# defaults hide shapes and modules with a single child.
_DEFAULT_SETTINGS_SCRIPT = b"""<script>
localStorage["model_explorer_show_on_node_item_types_v2"] ??= JSON.stringify({
  "Op node attributes": {selected: true, filterRegex: "^(gives|saved|recomputed|fallback):"},
  "Layer node attributes": {selected: true},
});
localStorage["model_explorer_settings"] ??= '{"keep_layers_with_a_single_child": true}';
</script></head>"""


def find_web_app() -> Path | None:
    """Return the directory of Model Explorer's web app, or None if it is not installed."""
    spec = importlib.util.find_spec("model_explorer")
    if spec is None or spec.origin is None:
        return None
    directory = Path(spec.origin).with_name("web_app")
    return directory if (directory / "index.html").is_file() else None


class _ExplorerServer(ThreadingHTTPServer):
    #: The web app's files, by URL path.
    static_files: dict[str, Path]
    #: JSON response bodies, by URL path and query.
    api_responses: dict[str, bytes]

    @override
    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _RequestHandler(BaseHTTPRequestHandler):
    server: _ExplorerServer

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        # Reject other host names, to prevent DNS rebinding.
        if self.headers.get("Host", "").partition(":")[0] not in (_HOST, "localhost"):
            self.send_error(HTTPStatus.FORBIDDEN)
        elif self.path in self.server.api_responses:
            self._send_body(self.server.api_responses[self.path], "application/json")
        elif path == "/":
            page = self.server.static_files["/index.html"].read_bytes()
            page = re.sub(rb'<link rel="preconnect"[^>]*>', b"", page)
            page = page.replace(b"</head>", _DEFAULT_SETTINGS_SCRIPT)
            self._send_body(page, "text/html")
        elif path in self.server.static_files:
            content_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
            self._send_body(self.server.static_files[path].read_bytes(), content_type)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _send_body(self, body: bytes, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", _CONTENT_SECURITY_POLICY)
        self.end_headers()
        self.wfile.write(body)

    @override
    def log_message(self, format: str, *args: Any) -> None:
        """Suppress the access log."""


@contextmanager
def serve_diagram(graph: Graph, port: int = 0) -> Iterator[str]:
    """Serve `graph` from a background thread, and yield the URL of the page.

    If `port` is 0, the operating system selects a free port. Raises `GradsmithError` if
    Model Explorer is not installed or `port` cannot be bound.
    """
    web_app = find_web_app()
    if web_app is None:
        raise GradsmithError(
            f"Model Explorer is not installed. Run `{INSTALL_COMMAND}`, or pass an output "
            "file with the suffix .svg, .png, .dot, .txt or .json."
        )
    # The token prevents other users of this machine from fetching the graph.
    token = secrets.randbits(52)
    page_data: dict[str, Any] = {"models": [{"url": f"graphs://gradsmith/{token}"}]}
    responses = {
        "/api/v1/get_extensions": json.dumps([_JSON_ADAPTER]),
        f"/api/v1/load_graphs_json?graph_index={token}": render_json(graph),
    }
    if overlay := build_saved_bytes_overlay(graph):
        page_data["nodeData"] = [f"node_data://saved bytes/{token}"]
        overlay_response = json.dumps({"content": json.dumps(overlay)})
        responses[f"/api/v1/load_node_data?node_data_index={token}"] = overlay_response
    try:
        server = _ExplorerServer((_HOST, port), _RequestHandler)
    except (OSError, OverflowError) as error:
        raise GradsmithError(f"Cannot listen on port {port}: {error}") from None
    with server:
        server.api_responses = {path: body.encode() for path, body in responses.items()}
        server.static_files = {
            f"/{file.relative_to(web_app).as_posix()}": file
            for file in web_app.rglob("*")
            if file.is_file()
        }
        thread = threading.Thread(
            target=server.serve_forever, kwargs={"poll_interval": 0.1}, daemon=True
        )
        thread.start()
        try:
            yield f"http://{_HOST}:{server.server_port}/?data={quote(json.dumps(page_data))}"
        finally:
            server.shutdown()
            thread.join()


def open_in_browser(graph: Graph, port: int = 0) -> None:
    """Open `graph` in a browser tab, and serve it until a KeyboardInterrupt."""
    with serve_diagram(graph, port) as url, suppress(KeyboardInterrupt):
        print(f"Model Explorer is at {url}\nPress Ctrl+C to stop.", flush=True)
        webbrowser.open_new_tab(url)
        threading.Event().wait()
