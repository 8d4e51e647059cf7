"""Makes the neighbours' vote ready while the devices train, since it needs no weights."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.inference.neighbours import Voters, keep_rows, repays_device
from jslide.io.matrices import with_width
from jslide.training import memory
from jslide.training.plan import Plan
from jslide.training.retraining import Lessons


@contextlib.contextmanager
def preparing_vote(
    lessons: Lessons, neighbours: int | None, schema: Schema, plan: Plan, scored_next: Dataset | None
) -> Iterator[Future[tuple[dict[str, Any], Voters | None]]]:
    """The model's extras and their voters, which count votes on `scored_next` until the block ends."""
    ended = threading.Event()

    def prepare() -> tuple[dict[str, Any], Voters | None]:
        extras = keep_rows(lessons.data, neighbours, lessons.row_weights)
        voters = Voters.from_extras(extras, schema)
        # The room comes last, since finding it out may start another program.
        if voters and scored_next and repays_device(scored_next.features) and memory.is_roomy(plan):
            # A fault here would cost the model. Scoring will meet it again, while the model is saved.
            with contextlib.suppress(Exception):
                voters.expect(with_width(scored_next.features, schema.features), ended.is_set)
        return extras, voters

    with ThreadPoolExecutor(1, thread_name_prefix="jslide-vote") as pool:
        try:
            yield pool.submit(prepare)
        finally:
            ended.set()
