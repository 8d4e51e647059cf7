"""A worker's queue. Requests that arrive while a batch is scored form the next, so a lone one never waits."""

from __future__ import annotations

import asyncio

from starlette.exceptions import HTTPException

from jslide.server import limits
from jslide.server.answers import Question, answer
from jslide.server.folder import ModelFolder
from jslide.server.metrics import Metrics


class Batcher:
    def __init__(self, folder: ModelFolder, metrics: Metrics) -> None:
        self._folder, self._metrics = folder, metrics
        self._queue = asyncio.Queue[tuple[Question, asyncio.Future[list[str] | Exception]]]()
        self._rows = 0  # waiting, or being scored

    async def ask(self, question: Question) -> list[str]:
        """A JSON record for each row."""
        if self._rows + len(question.rows) > limits.QUEUED_ROWS:
            cause = f"the queue of {limits.QUEUED_ROWS:,} rows is full. Try again."
            raise HTTPException(503, cause, {"Retry-After": "1"})
        self._rows += len(question.rows)
        future = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((question, future))
        if isinstance(found := await future, Exception):
            raise found
        return found

    async def run(self) -> None:
        while True:
            await self._answer_batch()  # a call of its own, so that no request outlives its answer

    async def _answer_batch(self) -> None:
        batch = [await self._queue.get()]
        rows = len(batch[0][0].rows)
        while rows < limits.BATCH_ROWS and not self._queue.empty():
            batch.append(self._queue.get_nowait())
            rows += len(batch[-1][0].rows)
        questions, futures = zip(*batch, strict=True)
        answers = await asyncio.to_thread(answer, self._folder.model, questions)
        self._rows -= rows
        self._metrics.batch_rows.observe(rows)
        for future, found in zip(futures, answers, strict=True):
            if not future.cancelled():
                future.set_result(found)
