"""Reading pretrained encoders, and their vectors."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from jslide.errors import ConfigError, InputError
from jslide.inference.device.embedding import embed
from jslide.io.pretrained import read_pretrained
from jslide.nn.network import module_of
from jslide.saved.transformer import tokenizer_of, transformer_part, with_cut_off

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


def vectors_of(name, texts):
    pretrained = read_pretrained(name)
    return embed(module_of(transformer_part(pretrained), None), tokenizer_of(pretrained).encode(texts)[0])


@pytest.mark.parametrize("case", REFERENCE["tiny"], ids=lambda case: case["options"]["architecture"])
def test_each_architecture_gives_the_reference_s_vectors(make_encoder, tmp_path, case):
    found = vectors_of(make_encoder(tmp_path, **case["options"]), [*case["texts"], " "])
    np.testing.assert_allclose(found[:-1, :6], case["vectors"], atol=1e-5)
    assert not found[-1].any()


@pytest.mark.network
def test_minilm_gives_the_reference_s_vectors():
    found = vectors_of("sentence-transformers/all-MiniLM-L6-v2", REFERENCE["minilm"]["texts"])
    np.testing.assert_allclose(found[:, :6], REFERENCE["minilm"]["vectors"], atol=1e-5)


@pytest.mark.parametrize("block_tokens", [4, 100])
def test_a_long_text_is_cut_before_its_closing_token_and_counted(
    block_tokens, make_encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr("jslide.data.tokens._BLOCK_TOKENS", block_tokens)
    pretrained = read_pretrained(make_encoder(tmp_path))
    tokens, cut = tokenizer_of(with_cut_off(pretrained, 4)).encode(["bam ban bap", "bam bam", "", "\ud800"])
    rows = [row.tolist() for row in np.split(tokens.indices, tokens.indptr[1:-1])]
    assert (rows, cut) == ([[0, 4, 5, 2], [0, 4, 4, 2], [], [0, 3, 2]], 1)
    with pytest.raises(ConfigError, match="room for 18"):
        with_cut_off(pretrained, 19)
    with pytest.raises(ConfigError, match="leaves no room for text"):
        tokenizer_of(with_cut_off(pretrained, 2))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: edit(f / "config.json", model_type="mpnet"), "architecture mpnet.*BERT, DistilBERT"),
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
