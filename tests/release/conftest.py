import os
import socket
import threading
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

import boto3
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from huggingface_hub import constants
from moto.server import create_backend_app

from tests.release import samples
from tests.release.hub_server import TOKEN, Hub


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


@pytest.fixture
def s3(serve, monkeypatch):
    with serve(create_backend_app("s3")) as server:
        for name, value in {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            monkeypatch.setenv(name, value)
        server.bucket = boto3.resource("s3", endpoint_url=server.url).create_bucket(Bucket=uuid.uuid4().hex)
        server.model = f"s3://{server.bucket.name}/model"
        server.requests.clear()
        yield server


@pytest.fixture
def hub(serve, monkeypatch):
    state = Hub()
    with serve(state.app) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        server.repos, server.objects, server.commit_sizes = state.repos, state.objects, state.commit_sizes
        yield server


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """The files of two pairs of keys."""
    folder = tmp_path_factory.mktemp("keys")
    pairs = [samples.key_pair(folder / name, ec.generate_private_key(ec.SECP256R1())) for name in ("ours", "theirs")]
    return SimpleNamespace(private=pairs[0][0], public=pairs[0][1], other_private=pairs[1][0], other_public=pairs[1][1])
