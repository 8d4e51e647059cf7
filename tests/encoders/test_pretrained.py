"""Reading pretrained encoders, and their vectors."""

import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from scipy.sparse import csr_matrix

from jslide.components.pretrained.bert_weights import in_8_bits
from jslide.components.pretrained.embedding import embed
from jslide.components.pretrained.files import read_pretrained, write_sentence_transformer
from jslide.components.pretrained.forward import Architecture
from jslide.components.pretrained.graph import build_graph
from jslide.components.pretrained.hub import find_files
from jslide.components.pretrained.plan import EncoderPlan
from jslide.components.pretrained.session import Session
from jslide.components.pretrained.tokens import tokenizer_of
from jslide.components.pretrained.transformer import Transformer
from jslide.config import Config
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError, InputError
from jslide.scoring.arrays import Table

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


def in_jax(pretrained, tokens):
    return embed(Transformer.of(*pretrained[:2], None), tokens)


def in_onnx(pretrained, tokens, convert=dict):
    weights = convert(pretrained.weights)
    return Session(Architecture.of(pretrained.config), Table(weights.pop("words")), weights).embed(tokens)


def vectors_of(name, texts, run):
    pretrained = read_pretrained(name)
    return run(pretrained, tokenizer_of(pretrained).encode(texts)[0])


each_architecture = pytest.mark.parametrize(
    "case", REFERENCE["tiny"], ids=lambda case: case["options"]["architecture"]
)


@each_architecture
@pytest.mark.parametrize("run", [in_jax, in_onnx])
def test_each_architecture_gives_the_reference_s_vectors(make_encoder, tmp_path, case, run):
    found = vectors_of(make_encoder(tmp_path, **case["options"]), [*case["texts"], " "], run)
    np.testing.assert_allclose(found[:-1, :6], case["vectors"], atol=1e-5)
    assert not found[-1].any()


@each_architecture
def test_in_8_bits_a_vector_is_near_and_the_same_in_any_batch(make_encoder, tmp_path, case):
    run, folder = functools.partial(in_onnx, convert=in_8_bits), make_encoder(tmp_path, **case["options"])
    found = vectors_of(folder, case["texts"], run)
    assert 1e-5 < np.abs(found[:, :6] - case["vectors"]).max() < 0.03
    np.testing.assert_array_equal(vectors_of(folder, case["texts"][1:2], run), found[1:2])


@each_architecture
def test_the_exported_graph_is_standard_and_ignores_padding(make_encoder, tmp_path, case):
    pretrained = read_pretrained(make_encoder(tmp_path, **case["options"]))
    weights = dict(pretrained.weights)
    graph = build_graph(Architecture.of(pretrained.config), weights, Table(weights.pop("words")))
    onnx.checker.check_model(graph, full_check=True)
    assert [opset.domain for opset in graph.opset_import] == [""]
    tokens = tokenizer_of(pretrained).encode(case["texts"])[0]
    mask = np.arange((lengths := np.diff(tokens.indptr)).max()) < lengths[:, None]
    (ids := np.full(mask.shape, 9))[mask] = tokens.indices
    inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
    (found,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(["sentence_embedding"], inputs)
    np.testing.assert_allclose(found[:, :6], case["vectors"], atol=1e-5)


def test_a_graph_that_is_too_large_for_one_file_takes_two(make_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("jslide.components.pretrained.files._MOST_ONNX_BYTES", 0)
    pretrained = read_pretrained(make_encoder(tmp_path / "tiny"))
    graph = build_graph(Architecture.of(pretrained.config), pretrained.weights)
    write_sentence_transformer(out := tmp_path / "out", pretrained, graph)
    assert (out / "model.onnx.data").is_file() and onnxruntime.InferenceSession(out / "model.onnx")


@pytest.mark.parametrize(
    ("architecture", "longest", "has_bias"), [("mpnet", 4, 1), ("modernbert", 5, 1), ("modernbert", 4, 0)]
)
def test_a_gradient_lowers_for_cuda_with_the_kernel_where_attention_has_no_bias(
    make_encoder, tmp_path, lower_for_cuda, sparse_rows, architecture, longest, has_bias
):
    transformer = Transformer.of(*read_pretrained(make_encoder(tmp_path, architecture))[:2], None)
    graph, params, rest = nnx.split(transformer, nnx.Param, ...)
    tokens = sparse_rows([4, 2], 100)[0]
    gradient = jax.grad(lambda params: nnx.merge(graph, params, rest)(tokens, longest).sum())
    assert (lower_for_cuda(gradient, params) == 0) == (has_bias or lower_for_cuda.kernels == "mosaic")


def test_modernbert_s_config_is_read_in_its_newer_spelling_too(make_encoder, tmp_path):
    ropes = {"full_attention": {"rope_theta": 5}, "sliding_attention": {"rope_theta": 7}}
    config = make_encoder(tmp_path, "modernbert") / "config.json"
    edit(config, layer_types=["sliding_attention", "full_attention"], rope_parameters=ropes)
    shape = Architecture.of(read_pretrained(tmp_path).config)
    assert (shape.rope_thetas, shape.windows) == ((7, 5), (3, 0))
    edit(config, rope_parameters=ropes | {"full_attention": {"rope_theta": 5, "rope_type": "yarn"}})
    with pytest.raises(ConfigError, match="scales its rotary positions"):
        read_pretrained(tmp_path)


@pytest.mark.network
@pytest.mark.parametrize("run", [in_jax, in_onnx])
def test_minilm_gives_the_reference_s_vectors(run):
    found = vectors_of("sentence-transformers/all-MiniLM-L6-v2", REFERENCE["minilm"]["texts"], run)
    np.testing.assert_allclose(found[:, :6], REFERENCE["minilm"]["vectors"], atol=1e-5)


def with_cut_off(pretrained, tokens):
    return pretrained._replace(config=pretrained.config | {"max_tokens": tokens})


@pytest.mark.parametrize("block_tokens", [4, 100])
def test_a_long_text_is_cut_before_its_closing_token_and_counted(
    block_tokens, make_encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr("jslide.components.pretrained.tokens._BLOCK_TOKENS", block_tokens)
    pretrained = read_pretrained(make_encoder(tmp_path))
    tokens, cut = tokenizer_of(with_cut_off(pretrained, 4)).encode(["bam ban bap", "bam bam", "", "\ud800"])
    rows = [row.tolist() for row in np.split(tokens.indices, tokens.indptr[1:-1])]
    assert (rows, cut) == ([[0, 4, 5, 2], [0, 4, 4, 2], [], [0, 3, 2]], 1)
    with pytest.raises(ConfigError, match="leaves no room for text"):
        tokenizer_of(with_cut_off(pretrained, 2))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: edit(f / "config.json", model_type="t5"), "architecture t5.*BERT, DistilBERT"),
        (lambda f: edit(f / "config.json", position_embedding_type="alibi"), "alibi positions"),
        (lambda f: edit(f / "config.json", hidden_size=64), "cannot read the weights"),
        (lambda f: edit(f / "1_Pooling/config.json", pooling_mode="lasttoken"), "pools by lasttoken"),
        (lambda f: (f / "modules.json").write_text('[{"type": "own.Code", "path": ""}]'), "modules own.Code"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "reads no pickle"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "cannot read the weights"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer.json"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(make_encoder, tmp_path, spoil, message):
    spoil(make_encoder(tmp_path))
    with pytest.raises(InputError, match=message):
        read_pretrained(tmp_path)


def test_a_missing_extra_is_named(make_encoder, tmp_path, monkeypatch):
    make_encoder(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ConfigError, match=r"jslide\[encoders\]"):
        read_pretrained(tmp_path)


def test_with_no_connection_the_message_says_so(monkeypatch):
    def refuse(*args, **options):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.model_info", refuse)
    with pytest.raises(ConfigError, match=r"cannot be reached \(no route\)"):
        read_pretrained("nobody/nothing")


def test_offline_only_a_copy_that_is_known_to_be_whole_is_used(make_encoder, tmp_path, monkeypatch):
    home, revision = tmp_path / "hub" / "models--some--one", "a" * 40
    snapshot = make_encoder(home / "snapshots" / revision, pooling="cls")
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text(revision)
    names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.*")]
    info = SimpleNamespace(sha=revision, siblings=[SimpleNamespace(rfilename=name) for name in names])
    cached = functools.partial(huggingface_hub.try_to_load_from_cache, cache_dir=home.parent)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", cached)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path)
    monkeypatch.setattr("huggingface_hub.model_info", mock.Mock(side_effect=OSError("no route")))
    assert read_pretrained("some/one").config["pooling"] == "cls"

    (snapshot / "modules.json").unlink()
    with pytest.raises(ConfigError, match=r"it has no modules\.json"):
        read_pretrained("some/one")

    info.siblings = [file for file in info.siblings if file.rfilename != "modules.json"]
    with mock.patch(
        "huggingface_hub.model_info", return_value=info
    ):  # one look online shows that it has none
        find_files("some/one")
    assert read_pretrained("some/one").config["pooling"] == "mean"


@pytest.mark.parametrize(
    ("name", "prefix"), [("e5-small-v2", "query: "), ("multilingual-e5-large-instruct", ""), ("be5-base", "")]
)
def test_the_e5_family_gets_its_prefixes(make_encoder, tmp_path, monkeypatch, name, prefix):
    monkeypatch.chdir(tmp_path)
    config = read_pretrained(make_encoder(name)).config
    assert (config["query_prefix"], config["label_prefix"]) == (prefix, prefix and "passage: ")


def test_prefixes_can_be_set(make_encoder, tmp_path):
    config = Config(encoder=str(make_encoder(tmp_path, prefix="kit ")), query_prefix="", label_prefix="dot ")
    data = Dataset(csr_matrix((1, 1)), csr_matrix((1, 1)), texts=["bam"], label_texts=["bam"])
    plan = EncoderPlan.of(config, data, np.arange(0))
    assert (plan.tokens.nnz, plan.label_tokens.nnz) == (3, 4)
