import contextlib
import dataclasses
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import requests
import uvicorn

import jslide
from jslide.data.memory import fit_features
from jslide.io.options import ReadOptions
from jslide.server.app import make_app
from jslide.server.folder import ModelFolder
from jslide.server.workers import listen
from tests.serving.conftest import folder, model  # noqa: F401
from tests.stored import Shape

ROOT = Path(__file__).parents[2]


class Client(requests.Session):
    def __init__(self, port):
        super().__init__()
        self.port, self.trust_env = port, False  # no proxy

    def request(self, method, path, **options):
        return super().request(method, f"http://127.0.0.1:{self.port}{path}", timeout=60, **options)

    def predict(self, **request):
        response = self.post("/predict", json=request)
        assert response.status_code == 200, response.text
        return response.json()["predictions"]


@contextlib.contextmanager
def serving(path, token=None):
    """One worker, in a thread."""
    server = uvicorn.Server(uvicorn.Config(make_app(ModelFolder(path), token), ws="none", log_config=None))
    with listen("127.0.0.1", 0) as listener, Client(listener.getsockname()[1]) as client:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def client(folder):  # noqa: F811
    with serving(folder / "model") as client:
        yield client


@pytest.fixture(scope="session")
def table_model(tmp_path_factory):
    """Its label follows from its category alone, whose names only their spelling tells apart."""
    options = ReadOptions(text_columns=("title", "body"), category_columns=("version",), id_column="sku")
    rows = {"sku": ["a", "b"], "title": ["cup", "cup"], "body": ["clay", "clay"], "version": ["1.1", "1.10"]}
    given, schema = fit_features(rows, options)
    schema = dataclasses.replace(schema, labels=2, label_names=["old", "new"])
    table = np.eye(schema.features, dtype=np.float32)
    weights = {"input_table": table, "bias_0": 0 * table[0], "label_table": given.features @ table}
    network = Shape(schema.features, 2, (schema.features,)).network(weights, counts := np.ones(2))
    path = tmp_path_factory.mktemp("table") / "shop"
    jslide.Model(schema, {}, {"network": network}, counts, 2).save(path)
    return path


@contextlib.contextmanager
def started(path, *flags, python=sys.executable, environment=None):
    line = [python, "-m", "jslide", "serve", path, "--port", "0", *flags]
    environment = environment or os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(line, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            first = server.stderr.readline()
            assert first.startswith(f"Serving {path} on http://127.0.0.1:"), first + server.stderr.read()
            with Client(int(first.rpartition(":")[2])) as client:
                client.headers["Connection"] = "close"  # so that any worker may answer
                yield server, client
        finally:
            server.terminate()
