"""Tests the HTTP server, with a fake Model Explorer web app."""

import http.client
import json
import socket
from urllib.parse import parse_qs, urlsplit

import pytest
from torch import fx

import gradsmith
from gradsmith.errors import GradsmithError
from gradsmith.view.readers.dispatch import read_diagram
from gradsmith.view.renderers import explorer_server

MODULE = fx.symbolic_trace(lambda x: x.sin())


@pytest.fixture(autouse=True)
def web_app(tmp_path, monkeypatch):
    (tmp_path / "private.txt").write_text("private")
    directory = tmp_path / "web_app"
    directory.mkdir()
    (directory / "index.html").write_text('<link rel="preconnect" href="fonts">page')
    (directory / "main.js").write_text("script")
    monkeypatch.setattr(explorer_server, "find_web_app", lambda: directory)


@pytest.fixture
def server_url():
    with explorer_server.serve_diagram(read_diagram(MODULE)) as url:
        yield urlsplit(url)


def fetch_path(server_url, path, **headers):
    """Send a GET request, and return the status code and the body."""
    connection = http.client.HTTPConnection(server_url.netloc, timeout=30)
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read()


def test_page_and_graph_are_served_on_loopback(server_url):
    assert server_url.hostname == "127.0.0.1"
    assert fetch_path(server_url, f"/?{server_url.query}") == (200, b"page")
    assert fetch_path(server_url, "/main.js") == (200, b"script")
    (model,) = json.loads(parse_qs(server_url.query)["data"][0])["models"]
    token = model["url"].rpartition("/")[2]
    _, body = fetch_path(server_url, f"/api/v1/load_graphs_json?graph_index={token}")
    assert json.loads(body)["graphs"][0]["nodes"][1]["label"] == ".sin"


def test_other_paths_and_host_names_are_rejected(server_url, tmp_path):
    for path in (
        "/../private.txt",
        f"/api/v1/read_text_file?path={tmp_path}/private.txt",
        "/api/v1/check_new_version",
        "/api/v1/load_graphs_json?graph_index=0",
    ):
        assert fetch_path(server_url, path)[0] == 404
    assert fetch_path(server_url, "/", Host="elsewhere.invalid")[0] == 403


def test_port_in_use_raises(server_url):
    with pytest.raises(
        GradsmithError, match=f"Cannot listen on port {server_url.port}"
    ):
        gradsmith.visualize(MODULE, port=server_url.port)


def test_keyboard_interrupt_stops_server_and_releases_port(monkeypatch, capsys):
    opened_urls = []

    def open_and_interrupt(url):
        opened_urls.append(urlsplit(url))
        assert fetch_path(opened_urls[0], "/")[0] == 200
        raise KeyboardInterrupt

    monkeypatch.setattr(explorer_server.webbrowser, "open_new_tab", open_and_interrupt)
    assert gradsmith.visualize(MODULE) is None
    assert opened_urls[0].geturl() in capsys.readouterr().out
    socket.create_server(("127.0.0.1", opened_urls[0].port)).close()
