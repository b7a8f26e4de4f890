"""Answers one request for a completion, from its body to its answer's last byte."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from functools import partial

from fastapi.responses import Response
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from runtime_loader.server.answer_reader import Piece
from runtime_loader.server.errors import ApiError, Json, bug, client_left
from runtime_loader.server.formats import Format
from runtime_loader.server.job import Job, Turns
from runtime_loader.server.model import AnyParameters
from runtime_loader.server.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_WRITE_BYTES = 64 << 10
_JSON = json.JSONEncoder(separators=(",", ":"))


class Exchange(Response):
    """A response that does its work while it is sent. Only then is a disconnect seen, whether it streams or not."""

    def __init__(self, service: Service, parameters_type: type[AnyParameters], format_type: type[Format]) -> None:
        super().__init__()
        self._service, self._parameters_type, self._format_type = service, parameters_type, format_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        job, watcher, failure = None, None, None
        try:
            async with service.bodies.receive(Request(scope, receive)) as body:
                # Admission waits for the body: a client that is still sending may lose a refusal to a reset.
                model, job = service.ready_model(), service.admit(self._format_type.id_prefix)
                watcher = asyncio.create_task(_abort_on_disconnect(job, receive))
                prepared = await service.bodies.process(partial(job.prepare, model, self._parameters_type), body)
            service.require_place()
            pieces = job.start(model.engine, prepared, service.output_turns)
            formatter = self._format_type(job, model, prepared.parameters)
            if prepared.parameters.stream:
                failure = await _stream(pieces, formatter, send)
            else:
                await _send_whole(await _join(pieces, formatter), send, service.output_turns)
                failure = client_left() if watcher.done() else None
        except ApiError as error:
            failure = error
            await error.response()(scope, receive, send)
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


async def _abort_on_disconnect(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.abort(client_left())


async def _stream(pieces: AsyncIterator[Piece], formatter: Format, send: Send) -> ApiError | None:
    """Sends each piece in one write. A failure comes after the status line, so it is sent as an event."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    failure, ending = None, b"data: [DONE]\n\n"
    try:
        async for piece in pieces:
            await send({"type": "http.response.body", "body": _events(formatter.chunks(piece)), "more_body": True})
    except ApiError as error:
        failure, ending = error, _events([error.body()]) + ending
    await send({"type": "http.response.body", "body": ending})
    return failure


def _events(objects: Iterable[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % _encode(item) for item in objects)


async def _join(pieces: AsyncIterator[Piece], formatter: Format) -> list[bytes | bytearray]:
    """The JSON of a whole answer, in parts.

    Its arrays with an entry for each token are encoded as the tokens arrive. With log-probabilities, doing that at
    the end would take seconds of the event loop, and many times the memory.
    """
    text, arrays = Piece(), defaultdict[str, bytearray](bytearray)
    async for piece in pieces:
        text.extend(piece)
        text.finish_reason = piece.finish_reason
        for choice in (choice for chunk in formatter.chunks(piece) for choice in chunk["choices"]):
            for name, entries in {**(choice["logprobs"] or {}), "token_ids": choice.get("token_ids")}.items():
                if entries:
                    arrays[name] += (b"," if arrays[name] else b"") + _encode(entries)[1:-1]
    # A quote inside a string is escaped, so the pattern finds only the arrays that `text` leaves empty.
    parts = re.split(rb'"(\w+)":\[\]', _encode(formatter.whole(text)))
    joined: list[bytes | bytearray] = [parts[0]]
    for name, after in zip(parts[1::2], parts[2::2], strict=True):
        joined += [b'"%s":[' % name, arrays[name.decode()], b"]" + after]
    return joined


async def _send_whole(parts: list[bytes | bytearray], send: Send, turns: Turns) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    writes = [memoryview(part)[at : at + _WRITE_BYTES] for part in parts for at in range(0, len(part), _WRITE_BYTES)]
    for write in writes[:-1]:
        await send({"type": "http.response.body", "body": bytes(write), "more_body": True})
        await turns.wait()
    await send({"type": "http.response.body", "body": bytes(writes[-1])})


def _encode(value: object) -> bytes:
    """ASCII only: some clients split lines at U+2028 and its kin."""
    return _JSON.encode(value).encode()
