"""Refusals and failures, in OpenAI's error shape."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from fastapi.responses import JSONResponse

from runtime_loader.errors import NonFiniteLogits

Json = dict[str, Any]

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    431: {"Connection": "close"},
    503: {"Retry-After": "1"},
}
_MAX_MESSAGE, _MAX_NAME = 1000, 80


class ApiError(Exception):
    """The message and the parameter's name may quote the request, so both are cut short."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(printable(_shorten(message, _MAX_MESSAGE)))
        self.status, self.code = status, code
        self.param = param and _shorten(param, _MAX_NAME)

    def body(self) -> Json:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.body(), self.status, headers or _HEADERS.get(self.status))


def unsupported(param: str, advice: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"This value of `{param}` is not supported. {advice}", param=param, code="unsupported_value")


def client_left() -> ApiError:
    """499 is nginx's status for a request that nobody waits for. It shows only in the log and the metrics."""
    return ApiError(499, "The client disconnected.", code="client_left")


def bug() -> ApiError:
    return ApiError(500, "This is a bug in mpkc. The server's log has the traceback.", code="bug")


def engine_failure(error: BaseException) -> ApiError:
    if isinstance(error, NonFiniteLogits):
        return ApiError(500, f"The model failed on this request: {error}", code="non_finite_logits")
    return ApiError(500, f"The engine failed: {error}", code="engine_failure")


def printable(text: str) -> str:
    """Python holds bytes that are not UTF-8 as lone surrogates, which no answer can carry. Each becomes `?`."""
    return text.encode(errors="replace").decode()


def log_word(text: str) -> str:
    """A client's text as one short word, percent-encoded so that it can spell neither a line nor a field."""
    return _shorten(quote(text, safe="/[]"), _MAX_NAME)


def _shorten(text: str, length: int) -> str:
    """Cuts the middle out of a long text, since a message's advice comes last."""
    return text if len(text) <= length else f"{text[: length // 2 - 3]}...{text[-length // 2 :]}"
