"""The last good model of a folder whose model may be replaced at any time."""

from __future__ import annotations

import gc
import logging
import os
from datetime import UTC, datetime
from pathlib import Path

from jslide.errors import InputError
from jslide.model.model import Model, load
from jslide.server import limits
from jslide.storage.folder import model_files

logger = logging.getLogger("jslide.server")

POLL_SECONDS = 1.0
_WARM_K = 15  # Annif's clients ask for 10


class ModelFolder:
    """The constructor loads the model and warms it up, or raises."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(path))  # not resolved, since a symlink may be moved
        self.error: str | None = None  # why the folder's present model is not the one that is served
        self._stamp = self._read_stamp()
        self.model, self.modified = self._load()

    def refresh(self) -> bool:
        """Takes up a new model if there is a sound one, and says whether it did."""
        if (stamp := self._read_stamp()) == self._stamp:
            return False
        self._stamp = stamp
        try:
            self.model, self.modified = self._load()
        except Exception as error:  # whatever is wrong with the new one, the old one works
            self.error = str(error) if isinstance(error, InputError) else repr(error)
            logger.warning(f"Process {os.getpid()} keeps the old model: {self.error}")
            return False
        self.error = None
        gc.collect()  # unmaps the old files
        logger.info(f"Process {os.getpid()} has loaded the new model.")
        return True

    def _load(self) -> tuple[Model, datetime]:
        model = load(self.path)
        model.warm_up(limits.BATCH_ROWS, _WARM_K)
        return model, datetime.fromtimestamp(int(model_files(self.path)[0].stat().st_mtime), UTC)

    def _read_stamp(self) -> object:
        """Of every file, so that a model which was half copied is tried again once it is whole."""
        try:
            found = [path.stat() for path in model_files(self.path)]
        except (InputError, OSError) as error:
            return str(error)
        return [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_mode) for file in found]
