"""Refusals and failures, in the error shape of each protocol."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from fastapi.responses import JSONResponse
from starlette.types import Scope

from runtime_loader.errors import NonFiniteLogits

Json = dict[str, Any]

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 500: "api_error", 503: "overloaded_error"}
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

    def response(self, scope: Scope | None, headers: Mapping[str, str] | None = None) -> JSONResponse:
        """`scope` is None if the request is too broken to tell its protocol."""
        shape = _shape_for(scope) if scope else openai_error
        return JSONResponse(shape(self), self.status, headers or _HEADERS.get(self.status))


def openai_error(error: ApiError) -> Json:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> Json:
    """The shape has no code, so agents tell by the first words that they must shorten their history."""
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


def ollama_error(error: ApiError) -> Json:
    return {"error": str(error)}


def speaks_anthropic(scope: Scope) -> bool:
    """Anthropic's clients share the route of the models with OpenAI's, and differ from them by a header."""
    if scope["path"].startswith("/v1/models"):
        return any(name == b"anthropic-version" for name, _ in scope["headers"])
    return bool(scope["path"].startswith("/v1/messages"))


def _shape_for(scope: Scope) -> Callable[[ApiError], Json]:
    if speaks_anthropic(scope):
        return anthropic_error
    return ollama_error if scope["path"].startswith("/api/") else openai_error


def invalid(param: str, reason: str) -> ApiError:
    return ApiError(400, f"`{param}` is not valid: {reason}.", param=param, code="invalid_value")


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
