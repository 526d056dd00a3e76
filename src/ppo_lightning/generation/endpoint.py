"""A model behind an OpenAI-compatible server."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from ppo_lightning.config.groups import EndpointSettings, SamplingSettings
from ppo_lightning.errors import UserError, first_line, require_extra
from ppo_lightning.generation.chat import ChatClient, ChatRequest

log = logging.getLogger(__name__)

REFUSALS = (400, 413, 422)
"""Statuses that may concern one request alone, such as one that is too long."""
MOST_REFUSED_AT_FIRST = 8


class Refused(UserError):
    pass


class Endpoint(ChatClient):
    def __init__(self, name: str, settings: EndpointSettings, sampling: SamplingSettings) -> None:
        require_extra("openai", "endpoints", "endpoint.url")
        from openai import OpenAI

        if sampling.lowest_limit or sampling.sentence_after_words or not sampling.stop_at_eos:
            raise UserError("Of sampling, an endpoint takes only max_new_tokens, temperature, top_k, top_p and stop.")
        super().__init__(name, sampling)
        self.settings, self._has_answered = settings, False
        if settings.key_variable != EndpointSettings().key_variable and not os.environ.get(settings.key_variable):
            raise UserError(f"endpoint.key_variable names {settings.key_variable}, which is empty. Put the key in it.")
        self._key = os.environ.get(settings.key_variable) or "unset"  # A server of one's own needs none.
        self.client = OpenAI(
            base_url=settings.url, api_key=self._key, timeout=settings.timeout, max_retries=settings.retries
        )

    def ask(self, requests: dict[int, ChatRequest], keep: Callable[[int, str], None]) -> None:
        """After a failure or Ctrl-C no new request starts, and those under way are waited for and kept.

        A request that is refused while others are answered gets an empty reply, so that one row cannot block a file.
        """
        stopped = Event()
        refused: dict[int, Refused] = {}

        def work(key: int) -> None:
            try:
                if not stopped.is_set():
                    keep(key, self._reply(requests[key]))
                    self._has_answered = True
            except Refused as error:
                refused[key] = error
                if len(refused) >= MOST_REFUSED_AT_FIRST + self.settings.concurrency and not self._has_answered:
                    stopped.set()
                    raise
            except Exception:
                stopped.set()
                raise

        with ThreadPoolExecutor(self.settings.concurrency) as pool:
            try:
                list(pool.map(work, requests))
            finally:
                stopped.set()
        if refused:
            first = next(iter(refused.values()))
            if not self._has_answered:
                raise first
            log.warning("%d refused requests count as empty replies. %s", len(refused), first)
        for key in refused:
            keep(key, "")

    def _reply(self, request: ChatRequest) -> str:
        from openai import OpenAIError, omit

        try:
            response = self.client.chat.completions.create(
                model=self.name,
                messages=request.messages,  # type: ignore[arg-type]
                max_tokens=self.sampling.max_new_tokens,
                temperature=self.sampling.temperature,
                top_p=self.sampling.top_p or omit,
                # OpenAI's own interface has no top-k, but that of vLLM and llama.cpp has.
                extra_body={"top_k": self.sampling.top_k} if self.sampling.top_k else None,
                stop=self.sampling.stop or omit,
                seed=request.seed % 2**31,
            )
        except (OpenAIError, ValueError) as error:
            reason = first_line(error).replace(self._key, "<key>")
            problem = f"{request.where}: {self.settings.url} failed ({reason})."
            if getattr(error, "status_code", None) in REFUSALS:
                raise Refused(problem) from None
            raise UserError(f"{problem} {self._cure(error)}") from None
        if not hasattr(response, "choices"):
            raise UserError(f"{self.settings.url} does not answer like an OpenAI server. Check endpoint.url.")
        return (response.choices[0].message.content or "") if response.choices else ""

    def _cure(self, error: Exception) -> str:
        from openai import APITimeoutError

        if isinstance(error, APITimeoutError):
            return "Raise endpoint.timeout, and run the command again."
        match getattr(error, "status_code", None):
            case 401 | 403:
                return f"Put a valid key in the environment variable {self.settings.key_variable}."
            case 429:
                return "Lower endpoint.concurrency or raise endpoint.retries, and run the command again."
        return f"Check the server, endpoint.url and the name {self.name}, and run the command again."
