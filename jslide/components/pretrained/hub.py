"""The files of a pretrained model, in a folder or on the Hugging Face Hub, and the packages to read them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jslide.errors import ConfigError, ModelError
from jslide.io.atomic import replacing

_TIMEOUT_SECONDS = 10
# A model may do without these, but one that has them gives other vectors if they are missed.
_SETTINGS_FILES = ("modules.json", "_config.json", "config_sentence_transformers.json")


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
        info = hub.model_info(name, timeout=_TIMEOUT_SECONDS)
    except import_extra("huggingface_hub.errors").HFValidationError:
        raise ConfigError(
            f"the encoder {name!r} is no folder, nor a Hugging Face name, which looks like "
            "sentence-transformers/all-MiniLM-L6-v2. Check its spelling."
        ) from None
    except Exception as error:  # each release of the client has another HTTP library, with its own errors
        return _downloaded_before(name, error)
    listed = [file.rfilename for file in info.siblings]
    with contextlib.suppress(OSError), replacing(_listing(name, info.sha)) as partial:
        partial.write_text(json.dumps(listed))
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


def _listing(model: str, revision: str) -> Path:
    """Names all the files of a revision. The client's own cache knows only those that were asked for."""
    return Path(import_extra("huggingface_hub").cached_assets_path("jslide", model), f"{revision}.json")


def _downloaded_before(model: str, error: Exception) -> ModelFiles:
    cached = functools.partial(import_extra("huggingface_hub").try_to_load_from_cache, model)
    if isinstance(config := cached("config.json"), str):
        snapshot, listed = Path(config).parent, None
        with contextlib.suppress(OSError, ValueError):
            listed = json.loads(_listing(model, snapshot.name).read_bytes())

        def has(name: str) -> bool:
            """The cache gives a path, or a mark that the model has no such file, or None if it cannot say."""
            may_exist = name.endswith(_SETTINGS_FILES) if listed is None else name in listed
            if (found := cached(name)) is None and may_exist:
                raise ConfigError(
                    f"Hugging Face cannot be reached ({_first_line(error)}), and the cached copy of {model} "
                    f"may be incomplete: it has no {name}. Run once with a connection; or if the model has "
                    f"no such file, set encoder={snapshot}"
                )
            return isinstance(found, str)

        return ModelFiles(model, has, snapshot.joinpath)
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
