"""The server's routes, with the checks of headers, origins and keys that come before them."""

import os
import secrets
from http import HTTPStatus

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime_loader.server.anthropic.formats import MessageFormat, describe_model
from runtime_loader.server.anthropic.parameters import CountParameters, MessageParameters
from runtime_loader.server.errors import ApiError, bug, speaks_anthropic
from runtime_loader.server.exchange import Exchange
from runtime_loader.server.formats import ChatFormat, CompletionFormat
from runtime_loader.server.lookups import DetokenizeParameters, LookupFormat, TokenizeParameters
from runtime_loader.server.ollama.catalog import API_VERSION, ShowParameters, list_loaded, list_models
from runtime_loader.server.ollama.formats import GenerateFormat, OllamaChatFormat
from runtime_loader.server.ollama.parameters import GenerateParameters, OllamaChatParameters
from runtime_loader.server.parameters import ChatParameters, CompletionParameters
from runtime_loader.server.protocol import AnyBody, Format
from runtime_loader.server.responses.formats import ResponseFormat
from runtime_loader.server.responses.parameters import ResponseParameters
from runtime_loader.server.service import Service

MAX_HEADERS = 200


def create_app(service: Service) -> ASGIApp:
    routes = _routes(service)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if len(scope["headers"]) > MAX_HEADERS:  # A header takes far more memory than its few bytes.
            scope["headers"].clear()
            error = ApiError(431, f"The request has more than {MAX_HEADERS} headers.", code="too_many_headers")
            service.note_refusal(error)
            await error.response(scope)(scope, receive, send)
        else:
            await service.input_turns.wait()  # One read can bring hundreds of requests.
            await routes(scope, receive, send)

    # CORS is the outermost layer, where `add_middleware` would not put it, so that a page can read every error too.
    return _Cors(app, service) if service.settings.cors_origins else app


class _Cors(CORSMiddleware):
    def __init__(self, app: ASGIApp, service: Service) -> None:
        origins, methods = service.settings.cors_origins, ("GET", "HEAD", "POST")
        super().__init__(app, origins, methods, allow_headers=["*"], expose_headers=["Retry-After"])
        self._service = service

    def preflight_response(self, request_headers: Headers) -> Response:
        response = super().preflight_response(request_headers)
        if response.status_code != 200:
            error = ApiError(response.status_code, "", code="preflight_refused")
            self._service.note_refusal(error, origin=request_headers["origin"])
        return response


def _routes(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(api_routes(service))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        state = service.state
        return JSONResponse({"status": state}, 200 if state == "ready" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type="text/plain; version=0.0.4")

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        service.note_refusal(error)
        return error.response(request.scope)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        method, path = request.method, request.scope["path"]
        code = HTTPStatus(error.status_code).name.lower()
        refusal = ApiError(error.status_code, f"{error.detail}: {method} {path}", code=code)
        service.note_refusal(refusal, method=method, path=path)
        return refusal.response(request.scope, error.headers)

    @app.exception_handler(Exception)
    async def report_bug(request: Request, error: Exception) -> Response:
        return bug().response(request.scope)

    return app


def api_routes(service: Service) -> APIRouter:
    """The routes that need the key."""
    settings = service.settings

    async def authorize(request: Request) -> None:
        if settings.api_key is not None and not _has_key(request, settings.api_key):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    router = APIRouter(dependencies=[Depends(authorize)])

    def post(path: str, body_type: type[AnyBody], format_type: type[Format[AnyBody]]) -> None:
        @router.post(path)
        async def exchange() -> Response:
            return Exchange(service, body_type, format_type)

    post("/v1/chat/completions", ChatParameters, ChatFormat)
    post("/v1/completions", CompletionParameters, CompletionFormat)
    post("/v1/responses", ResponseParameters, ResponseFormat)
    post("/v1/messages", MessageParameters, MessageFormat)
    post("/v1/messages/count_tokens", CountParameters, LookupFormat)
    post("/api/chat", OllamaChatParameters, OllamaChatFormat)
    post("/api/generate", GenerateParameters, GenerateFormat)
    post("/api/show", ShowParameters, LookupFormat)
    post("/tokenize", TokenizeParameters, LookupFormat)
    post("/detokenize", DetokenizeParameters, LookupFormat)

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        served = service.ready_model()
        if speaks_anthropic(request.scope):
            page = {"has_more": False, "first_id": served.name, "last_id": served.name}
            return JSONResponse({"data": [describe_model(served)]} | page)
        return JSONResponse({"object": "list", "data": [served.describe()]})

    @router.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        served = service.ready_model()
        served.require_name(name)
        return JSONResponse(describe_model(served) if speaks_anthropic(request.scope) else served.describe())

    @router.get("/api/tags")
    async def tags() -> Response:
        return JSONResponse(list_models(service.ready_model()))

    @router.get("/api/ps")
    async def loaded() -> Response:
        return JSONResponse(list_loaded(service.ready_model()))

    @router.api_route("/", methods=["GET", "HEAD"])
    async def heartbeat() -> Response:
        """Ollama's clients ask this before anything else."""
        service.ready_model()
        return PlainTextResponse("mpkc is running")

    @router.get("/api/version")
    async def version() -> Response:
        service.ready_model()
        return JSONResponse({"version": API_VERSION})

    return router


def _has_key(request: Request, api_key: str) -> bool:
    """Either header may have it: an agent may send a second key, meant for another service, in the other."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    keys = credentials if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    return any(secrets.compare_digest(key.encode("latin-1").strip(), os.fsencode(api_key)) for key in keys if key)
