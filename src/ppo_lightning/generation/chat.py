"""What a local model and an endpoint have in common, and the record that spares asking either twice."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from tqdm import tqdm

from ppo_lightning.config.groups import SamplingSettings
from ppo_lightning.data.conversations import Message
from ppo_lightning.files import json_line
from ppo_lightning.seeding import derive_seed


class ChatRequest(NamedTuple):
    messages: list[Message]
    seed: int
    where: str
    """For messages."""


class Journal:
    """Replies by request. With a `path`, each is on disk as soon as it arrives, and a later process finds it."""

    def __init__(self, path: Path | None = None) -> None:
        self.path, self._lock = path, Lock()
        self.replies: dict[int, str] = {}
        if path and path.exists():
            whole = path.read_bytes().rpartition(b"\n")[0]  # A kill may have cut the last line.
            self.replies = dict(map(json.loads, whole.splitlines()))
            with path.open("rb+") as file:
                file.truncate(len(whole) + bool(whole))

    def add(self, key: int, reply: str) -> None:
        with self._lock:
            self.replies[key] = reply
            if self.path:
                with self.path.open("a", encoding="utf-8") as file:
                    file.write(json_line([key, reply]))


class ChatClient:
    def __init__(self, name: str, sampling: SamplingSettings) -> None:
        self.name, self.sampling = name, sampling

    def replies(self, requests: Sequence[ChatRequest], journal: Journal | None = None) -> list[str]:
        """Return a reply to each request, asking only for those that `journal` lacks."""
        # Without the settings that are unset, a journal from before they existed has the same keys.
        settings = {
            key: x for key, x in asdict(self.sampling).items() if x is not None or key not in ("top_k", "top_p")
        }
        book, sampling = journal or Journal(), str(settings)
        keys = [derive_seed(self.name, sampling, str(request.messages), request.seed) for request in requests]
        wanted = {key: request for key, request in zip(keys, requests, strict=True) if key not in book.replies}
        with tqdm(total=len(wanted), unit=" replies", delay=2, leave=False, disable=journal is None) as bar:

            def keep(key: int, reply: str) -> None:
                book.add(key, reply.strip())
                bar.update()

            self.ask(wanted, keep)
        return [book.replies[key] for key in keys]

    def ask(self, requests: dict[int, ChatRequest], keep: Callable[[int, str], None]) -> None:
        """Hand each reply to `keep`, under its request's key, as soon as it is there."""
        raise NotImplementedError
