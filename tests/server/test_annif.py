"""Annif's REST API, through its own client, and against its own OpenAPI file."""

import dataclasses
import functools
import subprocess
import sys

import pytest
from annif_client import AnnifClient

from jslide.io.vocabulary import Vocabulary
from tests.server.conftest import serving
from tests.serving.conftest import TEXTS

SUGGEST, BATCH = "/v1/projects/model/suggest", "/v1/projects/model/suggest-batch"


@pytest.fixture
def annif(client, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return AnnifClient(f"http://127.0.0.1:{client.port}/v1/")


def test_the_folder_is_the_one_project(annif):
    assert annif.projects == [annif.get_project("model")] and annif.api_info["version"]
    for call in (annif.get_project, functools.partial(annif.suggest, text="a")):
        with pytest.raises(ValueError, match="no project 'other'"):
            call("other")


def test_suggestions_are_the_model_s_probabilities(annif, model):
    text = f"{TEXTS[0]} café & +%"
    ids, probabilities = model.predict([text], 10, probabilities=True)
    found = annif.suggest("model", text)
    assert [each["uri"] for each in found] == [model.label_names[i] for i in ids[0]]
    assert [each["score"] for each in found] == pytest.approx(probabilities[0].tolist())
    assert annif.suggest("model", text, threshold=found[2]["score"]) == found[:3]
    assert (annif.suggest("model", text, limit=2), annif.suggest("model", text, limit=0)) == (found[:2], [])


def test_a_batch_keeps_its_documents_ids(annif):
    documents = [{"text": TEXTS[0], "document_id": "first"}, {"text": ""}]
    first, second = annif.suggest_batch("model", documents, limit=2)
    assert (first["document_id"], second) == ("first", {"document_id": None, "results": []})
    assert [each["uri"] for each in first["results"]] == [
        e["uri"] for e in annif.suggest("model", TEXTS[0], 2)
    ]


def test_metadata_gives_the_model_s_columns(table_model):
    with serving(table_model) as client:
        for version, label in (("1.1", "old"), ("1.10", "new")):
            form = {"text": "clay", "metadata_title": "cup", "metadata_version": version, "metadata_x": "y"}
            (best, _) = client.post("/v1/projects/shop/suggest", data=form).json()["results"]
            record = {"title": "cup", "body": "clay", "version": version}
            assert best["uri"] == label
            assert best["score"] == client.predict(records=[record], probabilities=True)[0]["scores"][0]


CALLS = [
    ("get", "/v1/", {}, 200),
    ("get", "/v1/vocabs", {}, 200),
    ("get", "/v1/projects", {}, 200),
    ("get", "/v1/projects/model", {}, 200),
    ("get", "/v1/projects/other", {}, 404),
    ("post", SUGGEST, {"data": {"text": TEXTS[0], "language": "en"}}, 200),
    ("post", SUGGEST, {"data": {"limit": 1}}, 400),
    ("post", SUGGEST, {"data": {"text": "a", "threshold": 2}}, 400),
    ("post", SUGGEST, {"data": b"text=%ff"}, 400),
    ("post", BATCH, {"json": {"documents": [{"text": TEXTS[0], "document_id": "a"}, {"text": "b"}]}}, 200),
    ("post", BATCH, {"json": {"documents": []}, "params": {"limit": -1}}, 400),
    ("post", BATCH, {"json": {"documents": [{"text": "a"}] * 33}}, 400),
    ("post", BATCH, {"data": "[" * 100_000}, 400),
    ("post", "/v1/projects/model/learn", {"json": []}, 403),
]


def test_each_call_gets_annif_s_status(client):
    found = [client.request(method, path, **options).status_code for method, path, options, _ in CALLS]
    assert found == [status for *_, status in CALLS]


@pytest.mark.network
def test_each_answer_fits_annif_s_openapi_file(client, tmp_path):
    import yaml
    from openapi_schema_validator import OAS30Validator

    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-compile",
        "--target",
        tmp_path,
    ]
    subprocess.run([*install, "annif>=1.4"], check=True)
    api = yaml.safe_load((tmp_path / "annif" / "openapi" / "annif.yaml").read_text())
    for method, path, options, status in CALLS:
        response = client.request(method, path, **options)
        route = path.removeprefix("/v1").replace("model", "{project_id}").replace("other", "{project_id}")
        described = api["paths"][route][method]["responses"][str(status)]
        described = api["components"]["responses"].get(described.get("$ref", "").split("/")[-1], described)
        schema = described["content"][response.headers["Content-Type"]]["schema"]
        OAS30Validator(schema | {"components": api["components"]}).validate(response.json())


def test_a_vocabulary_gives_the_titles_the_language_and_the_parents(model, tmp_path):
    first, *others = model.label_names
    vocabulary = Vocabulary(
        titles={name: name.upper() for name in model.label_names},
        parents={name: [first] for name in others},
        languages=["fi"],
    )
    schema = dataclasses.replace(model.schema, vocabulary=vocabulary)
    dataclasses.replace(model, schema=schema).save(tmp_path / "subjects")
    with serving(tmp_path / "subjects") as client:
        (found,) = client.post("/v1/projects/subjects/suggest", {"text": TEXTS[0], "limit": 1}).json()[
            "results"
        ]
        assert found["label"] == found["uri"].upper()
        assert client.get("/v1/projects/subjects").json()["language"] == "fi"
        assert first in client.predict(texts=TEXTS[:1], top_k=2, parents=True)[0]["labels"]
