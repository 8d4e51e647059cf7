"""The files of a pretrained model, in a folder or on the Hugging Face Hub, and the packages to read them."""

from __future__ import annotations

import functools
import importlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jslide.errors import ConfigError, ModelError

_TIMEOUT_SECONDS = 10


def import_extra(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"a pretrained encoder needs the package {error.name}. "
            "Install it with: pip install 'jslide[encoders]'"
        ) from None


class ModelFiles(NamedTuple):
    model: str  # as the user named it
    has: Callable[[str], bool]
    fetch: Callable[[str], Path]  # downloads the file, if need be

    def path(self, name: str) -> Path:
        if not self.has(name):
            raise ModelError(f"the encoder {self.model} has no {name}. Give a whole Hugging Face model.")
        return self.fetch(name)

    def read_json(self, name: str, default: Any = None) -> Any:
        """Without a `default`, the file must be there."""
        if default is not None and not self.has(name):
            return default
        path = self.path(name)
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise self.damaged(name, error) from None

    def damaged(self, what: str, cause: object) -> ModelError:
        return ModelError(
            f"cannot read {what} of the encoder {self.model} ({cause}). "
            "Get the model again, or choose another."
        )


def find_files(name_or_folder: str | os.PathLike[str]) -> ModelFiles:
    """A folder comes before a model of the same name. With no connection, an earlier download is used."""
    name = os.fspath(name_or_folder)
    folder = Path(os.path.expanduser(name))
    if name and folder.is_dir():
        return _in_folder(name, folder)
    if folder.is_file():
        raise ConfigError(f"the encoder {name} is a file. Give the folder that holds the model.")
    hub = import_extra("huggingface_hub")
    try:
        listed = {file.rfilename for file in hub.model_info(name, timeout=_TIMEOUT_SECONDS).siblings}
    except import_extra("huggingface_hub.errors").HFValidationError:
        raise ConfigError(
            f"the encoder {name!r} is no folder, nor a Hugging Face name, which looks like "
            "sentence-transformers/all-MiniLM-L6-v2. Check its spelling."
        ) from None
    except Exception as error:  # each release of the client has another HTTP library, with its own errors
        return _downloaded_before(name, error)
    return ModelFiles(name, listed.__contains__, functools.partial(_download, name))


def _in_folder(model: str, folder: Path) -> ModelFiles:
    return ModelFiles(model, lambda name: (folder / name).is_file(), folder.joinpath)


def _download(model: str, name: str) -> Path:
    hub = import_extra("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(model, name))
    except Exception as error:
        raise ConfigError(
            f"cannot download {name} of the encoder {model} ({_first_line(error)}). Check the connection and "
            "the free disk space. A gated model also needs $HF_TOKEN."
        ) from None


def _downloaded_before(model: str, error: Exception) -> ModelFiles:
    config = import_extra("huggingface_hub").try_to_load_from_cache(model, "config.json")
    if isinstance(config, str) and any(Path(config).parent.rglob("*.safetensors")):
        return _in_folder(model, Path(config).parent)
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        raise ConfigError(
            f"the encoder {model} is no folder, and Hugging Face offers no model of that name. Check its "
            "spelling. A private model needs $HF_TOKEN."
        ) from None
    raise ConfigError(
        f"the encoder {model} is no folder, and Hugging Face cannot be reached ({_first_line(error)}). "
        "Check the connection, or download the model elsewhere and give its folder."
    ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@functools.lru_cache(maxsize=4)  # a large vocabulary takes a second, and serves both rows and labels
def load_tokenizer(json_text: str) -> Any:
    """The `tokenizers` object for a tokenizer.json, without the file's own padding and truncation."""
    tokenizer = import_extra("tokenizers").Tokenizer.from_str(json_text)
    if hasattr(tokenizer, "compile"):  # from release 1.0
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
