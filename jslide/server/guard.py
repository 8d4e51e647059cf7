"""What every request passes through: the token, the limits on bodies, the counts, and the form of errors."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import time
import traceback
from collections.abc import Mapping
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jslide.errors import InputError
from jslide.server import limits
from jslide.server.metrics import Metrics

logger = logging.getLogger("jslide.server")

_NEED_NO_TOKEN = ("/health", "/docs", "/openapi.json")


class Guard:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, token: str | None, metrics: Metrics) -> None:
        self._app, self._token, self._metrics = app, token, metrics
        self._queued_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, size, is_unread = time.perf_counter(), 0, True
        deadline = asyncio.get_running_loop().time() + limits.BODY_SECONDS

        async def receive_within_limits() -> Message:
            nonlocal size, is_unread
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"the body took over {limits.BODY_SECONDS} seconds.") from None
            is_unread = message.get("more_body", False)
            size += len(message.get("body", b""))
            self._queued_bytes += len(message.get("body", b""))
            self._check_size(size)
            return message

        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")  # never the path that was asked for
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.seconds.labels(route).observe(time.perf_counter() - began)
            await send(message)

        try:
            self._admit(scope)
            await self._app(scope, receive_within_limits, send_and_count)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = _as_problem(error, scope["path"])
            start = {"status": refusal.status_code, "headers": refusal.raw_headers}
            await send_and_count({"type": "http.response.start", **start})
            await send({"type": "http.response.body", "body": refusal.body, "more_body": True})
            # Closing on a client that is still sending would reset the connection before it reads the answer.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    while is_unread:
                        is_unread = (await receive()).get("more_body", False)
            await send({"type": "http.response.body"})
        finally:
            self._queued_bytes -= size

    def _admit(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._token and scope["path"] not in _NEED_NO_TOKEN:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._token.encode())
            if not (is_right and scheme.lower() == "bearer"):
                cause = "send the server's token, as in Authorization: Bearer TOKEN."
                raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})
        if declared := int(headers.get("content-length", 0)):
            self._check_size(declared)

    def _check_size(self, size: int) -> None:
        if size > limits.BODY_BYTES:
            raise HTTPException(413, f"a body may have {limits.BODY_BYTES >> 20} MiB. Send fewer rows.")
        if self._queued_bytes > limits.QUEUED_BYTES:
            cause = f"the queue of {limits.QUEUED_BYTES >> 20} MiB is full. Try again."
            raise HTTPException(503, cause, {"Retry-After": "1"})


def _as_problem(error: Exception, path: str) -> JSONResponse:
    invalid = 400 if path.startswith("/v1/") else 422  # Annif's API has no 422
    if isinstance(error, HTTPException):
        return _problem(error.status_code, error.detail, error.headers)
    if isinstance(error, ValidationError | RequestValidationError):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:80] or "body"
        return _problem(invalid, f"{place}: {first['msg']}.")
    if isinstance(error, InputError):
        return _problem(invalid, str(error))
    # Without its message, which may quote a row.
    logger.error(f"{type(error).__name__} in\n{''.join(traceback.format_tb(error.__traceback__))}")
    return _problem(500, "the server failed. Its log says where.")


def _problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    """As in RFC 9457, which Annif's clients expect too."""
    detail = detail.encode(errors="backslashreplace").decode()
    content = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    return JSONResponse(content, status, headers, "application/problem+json")
