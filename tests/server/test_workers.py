"""A folder that changes, and the command with its processes."""

import http.client
import json
import os
import shutil
import signal
import time
from unittest import mock

import pytest

import jslide
from jslide.cli import serve
from jslide.server.folder import ModelFolder
from jslide.server.workers import listen
from tests.server.conftest import started
from tests.serving.conftest import TEXTS


def renamed(model):
    return model.relabel(rename={name: name.upper() for name in model.label_names})


def test_a_half_copied_model_is_taken_up_once_it_is_whole(model, tmp_path):
    model.save(live := tmp_path / "live")
    renamed(model).save(new := tmp_path / "new")
    folder = ModelFolder(live)
    assert not folder.refresh()
    shutil.copy(new / "model.json", live)
    assert not folder.refresh() and "missing" in folder.error
    (weights,) = new.glob("weights-*")
    damaged = shutil.copytree(weights, live / weights.name) / "label_counts.npy"
    damaged.write_bytes(bytes(damaged.stat().st_size))
    assert not folder.refresh() and folder.model.label_names[0] == "t0"
    os.replace(weights / damaged.name, damaged)
    assert folder.refresh() and (folder.model.label_names[0], folder.error) == ("T0", None)


def test_a_moved_symlink_is_followed(model, tmp_path):
    model.save(tmp_path / "first")
    renamed(model).save(tmp_path / "second")
    (link := tmp_path / "current").symlink_to("first")
    folder = ModelFolder(link)
    link.unlink()
    link.symlink_to("second")
    assert folder.refresh() and (folder.model.label_names[0], folder.path.name) == ("T0", "current")


def test_what_cannot_be_served_is_refused_before_it_listens(folder, monkeypatch):
    monkeypatch.setattr(serve, "gc", mock.Mock())
    with pytest.raises(jslide.ModelError, match="does not exist"):
        serve.main(["missing"])
    with listen("127.0.0.1", 0) as taken, pytest.raises(jslide.ConfigError, match="cannot listen"):
        serve.main([str(folder / "model"), "--port", str(taken.getsockname()[1])])
    monkeypatch.setenv("JSLIDE_TOKEN", "")
    with pytest.raises(jslide.ConfigError, match="is empty"):
        serve.main(["missing"])


def wait_for(server, words, count):
    """Gives the process ids of the next `count` lines with those words."""
    lines = (line for line in server.stderr if words in line)
    return [int(next(word for word in next(lines).split() if word.isdecimal())) for _ in range(count)]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_workers_follow_the_folder_and_are_replaced_with_the_last_good_model(model, tmp_path):
    model.save(tmp_path)
    with started(tmp_path, "--workers", "2") as (server, client):
        (best,) = client.predict(texts=TEXTS[:1], top_k=1)[0]["labels"]
        renamed(model).save(tmp_path, overwrite=True)
        workers = set(wait_for(server, "has loaded the new model", 3)) - {server.pid}
        (tmp_path / "model.json").write_text("{")
        wait_for(server, "keeps the old model", 3)
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        assert set(wait_for(server, "replaces it", 2)) == workers
        for _ in range(5):
            assert client.predict(texts=TEXTS[:1], top_k=1)[0]["labels"] == [best.upper()]
        assert client.get("/health").json()["stale"]
        assert 'jslide_requests_total{route="/predict",status="200"} 6.0' in client.get("/metrics").text
    assert server.returncode == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs signals")
@pytest.mark.parametrize("workers", ["1", pytest.param("2", marks=pytest.mark.slow)])
def test_sigterm_finishes_a_request_in_flight_and_nothing_is_logged(table_model, workers):
    with started(table_model, "--workers", workers) as (server, client):
        body = json.dumps({"texts": ["confidential cup"]}).encode()
        connection = http.client.HTTPConnection("127.0.0.1", client.port, timeout=60)
        connection.request(
            "POST", "/predict", headers={"Content-Length": len(body), "Expect": "100-continue"}
        )
        assert b" 100 " in connection.sock.recv(100)  # its route has begun
        server.terminate()
        with pytest.raises(OSError):
            while client.get("/health").ok:
                time.sleep(0.02)
        connection.send(body)
        assert json.load(connection.getresponse())["predictions"][0]["labels"]
        assert (server.wait(60), server.stderr.read()) == (0, "")
