"""One vLLM server: its routes, giving it weights, and making sure that a reply came from those."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from threading import Event, Lock
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import requests

from ppo_lightning.config.engines import VllmSettings
from ppo_lightning.errors import UserError
from ppo_lightning.retries import TRANSIENT_STATUSES, pause_before

log = logging.getLogger(__name__)

T = TypeVar("T")

AS_STARTED = "default"
"""The version that a server reports until its weights are replaced, and again after a restart."""
CONNECT_SECONDS = 10
NEEDS = {
    "/weight_info": "Start it with VLLM_SERVER_DEV_MODE=1, and vLLM 0.28 or later.",
    "/v1/load_lora_adapter": (
        "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank that suffices, on the "
        "adapter's base model, and set engine.weights_dir to a folder that it sees."
    ),
    "/collective_rpc": "Start it on the model that is trained, and set engine.weights_dir to a folder that it sees.",
    "/v1/completions": "Check that it serves the model that is trained, with a --max-model-len that suffices.",
}
"""What to do if a route refuses."""


class Weights(NamedTuple):
    label: str
    """Unique to one version of one run's weights."""
    folder: Path | None
    """None stands for the weights that the server was started with."""
    is_adapter: bool = False


class Interrupted(Exception):
    """Another try may succeed. The message follows the server's address in a sentence."""


class Server:
    """Any thread may ask for completions. A restart is noticed by the version that the server reports."""

    def __init__(self, url: str, settings: VllmSettings) -> None:
        self.url, self.settings, self._key = url, settings, os.environ.get(settings.key_variable, "").strip()
        if not self._key and settings.key_variable != VllmSettings.key_variable:
            raise UserError(f"engine.key_variable names {settings.key_variable}, which is empty. Put the key in it.")
        self.gave_up, self._lock = Event(), Lock()
        self._version: str | None = None
        """What the server reported when it was last known to hold `weights`."""
        self._has_sampled = self._has_warned = False
        base = self._retrying(self._models)[0]
        self.name, self.model, self.context = base["id"], base.get("root", base["id"]), base.get("max_model_len")

    def is_as_started(self) -> bool:
        return self._retrying(self._reported_version) == AS_STARTED

    def expect(self, weights: Weights) -> None:
        """Have later completions come from `weights`, which are sent whenever the server is found to lack them."""
        self.weights, self._version = weights, None
        self.gave_up.clear()

    def provide(self) -> None:
        self._retrying(self._confirmed_version)

    def forget(self, weights: Weights) -> None:
        """Unload an adapter. If that fails, the server has lost it already or only keeps it in vain."""
        if weights.is_adapter:
            try:
                self._call("/v1/unload_lora_adapter", {"lora_name": weights.label}, CONNECT_SECONDS)
            except (Interrupted, UserError):
                return

    def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        def attempt() -> dict[str, Any]:
            version, name = self._confirmed_version(), self.weights.label if self.weights.is_adapter else self.name
            try:
                reply = self._call("/v1/completions", {"model": name, **request})
                if self._reported_version() != version:
                    raise Interrupted("has had its weights changed, by a restart or by another user")
            except Interrupted:
                self._version = None
                raise
            self._has_sampled = True
            return reply["choices"][0]

        return self._retrying(attempt)

    def _confirmed_version(self) -> str:
        with self._lock:
            if (version := self._version) is None:
                ensure = self._ensure_adapter if self.weights.is_adapter else self._ensure_whole
                version = self._version = ensure(self._reported_version())
            return version

    def _ensure_adapter(self, version: str) -> str:
        if version != AS_STARTED:
            raise UserError(f"Another run has replaced the weights on {self.url}, under this adapter. Restart it.")
        if self.weights.label not in (model["id"] for model in self._models()):
            adapter = {"lora_name": self.weights.label, "lora_path": str(self.weights.folder), "load_inplace": True}
            self._call("/v1/load_lora_adapter", adapter)
            self._reset_prefix_cache()
        return version

    def _ensure_whole(self, version: str) -> str:
        if version.partition("/")[0] == self.weights.label:
            return version
        if self.weights.folder is None:
            raise UserError(f"Another run has replaced the weights on {self.url}. Give each run its own servers.")
        # Each sending has its own version, so that a reply which another rank's sending has overtaken is noticed.
        version = f"{self.weights.label}/{uuid4().hex}"
        self._call("/update_weight_version", {"new_version": f"loading/{version}"})
        self._call(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(self.weights.folder)}}
        )
        self._reset_prefix_cache()
        if self._reported_version() != f"loading/{version}":
            raise Interrupted("was restarted or given other weights while it loaded these")
        self._call("/update_weight_version", {"new_version": version})
        return version

    def _reset_prefix_cache(self) -> None:
        """The server would go on using the keys and values that its earlier weights made of a prompt."""
        if self._call("/reset_prefix_cache?reset_running_requests=true", {}).get("success") is False:
            raise Interrupted("could not empty its prefix cache")

    def _models(self) -> list[dict[str, Any]]:
        if not (models := self._call("/v1/models").get("data")):
            raise UserError(f"{self.url} does not answer like a vLLM server. Check engine.url.")
        return models

    def _reported_version(self) -> str:
        return str(self._call("/weight_info").get("weight_version"))

    def _retrying(self, attempt: Callable[[], T]) -> T:
        for retry in range(self.settings.retries + 1):
            try:
                result, self._has_warned = attempt(), False
                return result
            except Interrupted as error:
                problem = f"{self.url} {error}"
            if retry < self.settings.retries and not self._has_warned:
                self._has_warned = True
                log.warning("%s. Trying again, up to engine.retries=%d times.", problem, self.settings.retries)
            if retry == self.settings.retries or self.gave_up.wait(pause_before(retry)):
                break
        raise UserError(f"{problem}. Check the server and engine.url, and give the command again to go on.")

    def _call(self, route: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> dict[str, Any]:
        """GET a route, or POST a body to it. Some routes answer in plain text, which says nothing more."""
        try:
            response = requests.request(
                "GET" if body is None else "POST",
                self.url + route,
                json=body,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=(CONNECT_SECONDS, timeout or self.settings.timeout),
                allow_redirects=False,
            )
            if response.status_code == requests.codes.ok:
                is_object = response.headers.get("Content-Type", "").startswith("application/json")
                return (is_object and response.json()) or {}
        except requests.ReadTimeout:
            raise Interrupted(f"gave no reply within engine.timeout={self.settings.timeout:g} seconds") from None
        except requests.RequestException as error:
            raise Interrupted(f"gave no reply ({type(error).__name__})") from None
        raise self._failure(route, response)

    def _failure(self, route: str, response: requests.Response) -> Exception:
        status, text = response.status_code, response.text.replace(self._key, "<key>") if self._key else response.text
        problem = f"answered {route} with {status}: {text!r:.300}"
        if status in (requests.codes.unauthorized, requests.codes.forbidden):
            return UserError(f"{self.url} wants a key. Put it in the variable {self.settings.key_variable}.")
        has_lost_adapter = status == requests.codes.not_found and route == "/v1/completions"
        # Before anything has worked, an internal error is far likelier to be a wrong model or folder than to pass.
        is_mistake = status == requests.codes.internal_server_error and not self._has_sampled
        if has_lost_adapter or (status in TRANSIENT_STATUSES and not is_mistake):
            return Interrupted(problem)
        return UserError(f"{self.url} {problem}. {NEEDS.get(route, 'Check the server and engine.url.')}")
