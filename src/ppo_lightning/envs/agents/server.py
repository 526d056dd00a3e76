"""The OpenAI-compatible server. It runs on the background loop, and listens only while a rollout is being played."""

import os
import secrets
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol
from urllib.request import getproxies

from aiohttp import web

from ppo_lightning.envs.agents.replies import CREATED, Reply
from ppo_lightning.envs.agents.requests import ApiError, ChatRequest, read_request

HOST = "127.0.0.1"
MOST_BYTES = 4 * 2**20
MOST_OPEN_FILES = 10240
"""Each agent needs two sockets, and a process may start with room for only 256 files. macOS allows no more."""
WAITING_CONNECTIONS = 4096
ROUTES = "POST /v1/chat/completions and GET /v1/models"


class Client(Protocol):
    """One episode's agent, as the server sees it."""

    last_refusal: ApiError | None

    async def ask(self, request: ChatRequest, is_retry: bool) -> Reply: ...


class Server:
    def __init__(self) -> None:
        self._clients: dict[str, Client] = {}
        """The agents that are running, by their keys."""
        self._port = 0

    @property
    def base_url(self) -> str:
        return f"http://{HOST}:{self._port}/v1"

    async def open(self, context: int | None) -> None:
        """Listen on the same port as before, in case an agent has kept its client, or else on any free port."""
        self._context = context
        _allow_many_files()
        _bypass_proxies()
        app = web.Application(middlewares=[self._guard], client_max_size=MOST_BYTES)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._describe_model)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, HOST, self._port, backlog=WAITING_CONNECTIONS).start()
        except OSError:
            await web.TCPSite(self._runner, HOST, 0, backlog=WAITING_CONNECTIONS).start()
        self._port = self._runner.addresses[0][1]

    async def close(self) -> None:
        self._clients.clear()
        await self._runner.cleanup()

    def admit(self, client: Client) -> str:
        """Return a new key, whose requests go to `client` until it is revoked."""
        key = f"sk-{secrets.token_hex(24)}"
        self._clients[key] = client
        return key

    def revoke(self, key: str) -> None:
        self._clients.pop(key, None)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Callable[..., Awaitable[Any]]) -> web.StreamResponse:
        """Check the key before reading anything else, and give every error OpenAI's form."""
        client = None
        try:
            client = self._client_of(request)
            return await handler(request)
        except ApiError as error:
            refusal = error
        except web.HTTPRequestEntityTooLarge:
            refusal = ApiError(f"A request may have at most {MOST_BYTES} bytes.", code="request_too_large", status=413)
        except web.HTTPClientError as error:
            text = f"{request.method} {request.path} is not served. The endpoint has only {ROUTES}."
            refusal = ApiError(text, code="unknown_url", status=error.status)
        if client:
            client.last_refusal = refusal
        return web.json_response(refusal.body, status=refusal.status)

    def _client_of(self, request: web.Request) -> Client:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or key not in self._clients:
            raise dead_key()
        return self._clients[key]

    async def _complete(self, request: web.Request) -> web.Response:
        chat = read_request(await request.read())
        is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # OpenAI's clients send this.
        reply = await self._client_of(request).ask(chat, is_retry)
        if not chat.stream:
            return web.json_response(reply.whole())
        events = reply.events(with_usage=bool(chat.stream_options.get("include_usage")))
        return web.Response(text="".join(events), content_type="text/event-stream")

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model("policy")]})

    async def _describe_model(self, request: web.Request) -> web.Response:
        return web.json_response(self._model(request.match_info["name"]))

    def _model(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": CREATED, "owned_by": "user", "max_model_len": self._context}


def dead_key() -> ApiError:
    text = "The key is not that of an episode in progress. Each episode has its own, so make a client in each."
    return ApiError(text, code="invalid_api_key", status=401)


def _allow_many_files() -> None:
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(MOST_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _bypass_proxies() -> None:
    """Keep a client from sending the prompts and the key to a proxy, which could not reach this machine's loopback."""
    proxies = getproxies()
    exempt = [host.strip() for host in proxies.get("no", "").split(",") if host.strip()]
    if proxies.keys() & {"http", "all"} and not {HOST, "*"} & {*exempt}:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*exempt, HOST])
