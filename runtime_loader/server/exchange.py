"""Answers one request that has a body, from its first byte to its answer's last."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, NamedTuple

from fastapi.responses import Response
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from runtime_loader.answering import Piece
from runtime_loader.errors import MpkcError
from runtime_loader.server.answer import Answer
from runtime_loader.server.errors import ApiError, bug, client_left
from runtime_loader.server.job import Job
from runtime_loader.server.model import ServedModel
from runtime_loader.server.protocol import AnyBody, Format
from runtime_loader.server.service import Service
from runtime_loader.server.turns import Turns
from runtime_loader.server.wire import encode_in_parts

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_WRITE_BYTES = 64 << 10

Pieces = AsyncIterator[tuple[Answer, Piece]]


class _Plan(NamedTuple):
    answers: list[Answer]
    formatter: Format[Any]
    stream: bool
    refusal: Callable[[MpkcError], ApiError]


class Exchange(Response):
    """A response that does its work while it is sent. Only then is a disconnect seen, whether it streams or not."""

    def __init__(self, service: Service, body_type: type[AnyBody], format_type: type[Format[AnyBody]]) -> None:
        super().__init__()
        self._service, self._body_type = service, body_type
        self._format_type: type[Format[Any]] = format_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        job, watcher, failure = None, None, None
        try:
            async with service.bodies.receive(Request(scope, receive)) as body:
                # Admission waits for the body: a client that is still sending may lose a refusal to a reset.
                model, job = service.ready_model(), service.admit(self._format_type.id_prefix)
                watcher = asyncio.create_task(_abort_on_disconnect(job, receive))
                formatter, stream = await self._start(job, model, body)
            pieces = job.pieces(service.output_turns)
            if stream:
                failure = await _stream(pieces, formatter, send)
            else:
                async for answer, piece in pieces:
                    formatter.collect(answer, piece)
                await _send_whole(encode_in_parts(formatter.whole()), send, service.output_turns)
                failure = client_left() if watcher.done() else None
        except ApiError as error:
            failure = error
            await error.response(scope)(scope, receive, send)
        except Exception:
            failure = bug()
            raise
        finally:
            if watcher:
                watcher.cancel()
            if failure:  # The frames of its traceback hold the parsed body, in a cycle with this one.
                failure.__traceback__ = failure.__context__ = None
            if job:
                service.retire(job, failure)
            elif failure:
                service.note_refusal(failure)

    async def _start(self, job: Job, model: ServedModel, body: bytearray) -> tuple[Format[Any], bool]:
        """The parsed body ends with this call."""
        service = self._service
        plan = await service.bodies.process(partial(self._plan, job, model), body)
        service.require_places(len(plan.answers))
        try:
            await job.start(plan.answers, service.input_turns)
        except MpkcError as error:
            raise plan.refusal(error) from None
        return plan.formatter, plan.stream

    def _plan(self, job: Job, model: ServedModel, text: bytearray) -> _Plan:
        """Does all the work that grows with the body."""
        job.raise_if_aborted()
        body = self._body_type.parse(text)
        body.require_model(model)
        try:
            return _Plan(body.answers(model), self._format_type(job, model, body), body.stream, body.refusal)
        except MpkcError as error:
            raise body.refusal(error) from None


async def _abort_on_disconnect(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.abort(client_left())


async def _stream(pieces: Pieces, formatter: Format[Any], send: Send) -> ApiError | None:
    """Sends each piece in one write."""
    headers = [(b"content-type", formatter.stream_type), *_STREAM_HEADERS]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if opening := formatter.opening():
        await send({"type": "http.response.body", "body": opening, "more_body": True})
    failure = None
    try:
        async for answer, piece in pieces:
            if events := formatter.events(answer, piece):
                await send({"type": "http.response.body", "body": events, "more_body": True})
    except ApiError as error:
        failure = error
    await send({"type": "http.response.body", "body": formatter.ending(failure)})
    return failure


async def _send_whole(parts: list[bytes | bytearray], send: Send, turns: Turns) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    writes = [memoryview(part)[at : at + _WRITE_BYTES] for part in parts for at in range(0, len(part), _WRITE_BYTES)]
    for write in writes[:-1]:
        await send({"type": "http.response.body", "body": bytes(write), "more_body": True})
        await turns.wait()
    await send({"type": "http.response.body", "body": bytes(writes[-1])})
