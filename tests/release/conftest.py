import os
import socket
import threading
from contextlib import contextmanager

import pytest

from tests.release import samples


@pytest.fixture
def artifact(tmp_path):
    return samples.artifact(tmp_path / "artifact")


class Server:
    """A WSGI application on loopback. `before(method, path)` sees each request, and may return a status for it."""

    def __init__(self, app):
        self.app, self.requests = app, []
        self.before = lambda method, path: None

    def __call__(self, environ, start_response):
        self.requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"]))
        if status := self.before(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            start_response(status, [("Content-Length", "0")])
            return []
        return self.app(environ, start_response)


@pytest.fixture
def serve(monkeypatch):
    """Starts servers, and keeps the machine's own credentials, proxies and name lookups out of the test."""
    from werkzeug.serving import make_server

    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "HF_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1", f"the test would have contacted {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)

    @contextmanager
    def running(app):
        server = Server(app)
        listener = make_server("127.0.0.1", 0, server, threaded=True)
        server.url = f"http://127.0.0.1:{listener.port}"
        thread = threading.Thread(target=listener.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server
        finally:
            listener.shutdown()
            thread.join()

    return running
