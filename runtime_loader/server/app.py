"""The server's routes, with the checks of headers, origins and keys that come before them."""

import os
import secrets
from http import HTTPStatus

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime_loader.server.errors import ApiError, bug
from runtime_loader.server.exchange import Exchange
from runtime_loader.server.formats import ChatFormat, CompletionFormat
from runtime_loader.server.parameters import ChatParameters, CompletionParameters
from runtime_loader.server.service import Service

MAX_HEADERS = 200


def create_app(service: Service) -> ASGIApp:
    routes = _routes(service)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if len(scope["headers"]) > MAX_HEADERS:  # A header takes far more memory than its few bytes.
            scope["headers"].clear()
            error = ApiError(431, f"The request has more than {MAX_HEADERS} headers.", code="too_many_headers")
            service.note_refusal(error)
            await error.response()(scope, receive, send)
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
    app.include_router(_api(service))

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
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        method, path = request.method, request.scope["path"]
        code = HTTPStatus(error.status_code).name.lower()
        refusal = ApiError(error.status_code, f"{error.detail}: {method} {path}", code=code)
        service.note_refusal(refusal, method=method, path=path)
        return refusal.response(error.headers)

    @app.exception_handler(Exception)
    async def report_bug(request: Request, error: Exception) -> Response:
        return bug().response()

    return app


def _api(service: Service) -> APIRouter:
    settings = service.settings

    async def authorize(request: Request) -> None:
        if settings.api_key is not None and not _has_key(request, settings.api_key):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    router = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])

    @router.post("/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(service, ChatParameters, ChatFormat)

    @router.post("/completions")
    async def completions() -> Response:
        return Exchange(service, CompletionParameters, CompletionFormat)

    @router.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [service.ready_model().describe()]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        served = service.ready_model()
        served.require_name(name)
        return JSONResponse(served.describe())

    return router


def _has_key(request: Request, api_key: str) -> bool:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    key = credentials.encode("latin-1").strip()
    return scheme.lower() == "bearer" and secrets.compare_digest(key, os.fsencode(api_key))
