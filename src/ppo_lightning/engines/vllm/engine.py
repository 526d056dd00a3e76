"""The engine that samples on vLLM servers, and sends them the policy's weights."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from uuid import uuid4

from peft import PeftModel

from ppo_lightning.config.engines import VllmSettings
from ppo_lightning.engines.engine import Decoding
from ppo_lightning.engines.vllm.checking import Checker
from ppo_lightning.engines.vllm.served import ServedEngine
from ppo_lightning.engines.vllm.server import AS_STARTED, Server, Weights
from ppo_lightning.engines.vllm.weight_files import gather_weights, write_weights
from ppo_lightning.errors import UserError
from ppo_lightning.files import remove
from ppo_lightning.models.policy import Policy


class VllmEngine(ServedEngine):
    """The first rank writes the weights, sends them and checks the result."""

    def __init__(self, policy: Policy, settings: VllmSettings, decoding: Decoding) -> None:
        if policy.backbone.soft_prompt is not None or policy.has_adapter_embeddings:
            what = "a soft prompt" if policy.backbone.soft_prompt else "an adapter with embeddings of its own"
            raise UserError(f"A vLLM server cannot be given {what}. Set engine=builtin.")
        super().__init__(policy.backbone.placement.parallel.ranks, settings, decoding)
        self.policy = policy
        self._checkers = [Checker(policy, x.url, decoding.temperature or 1.0, x.context) for x in self.servers]
        self._name = f"ppo-lightning-{self.ranks.gather(uuid4().hex[:12])[0]}"
        self._weights: Weights | None = None

    def sync_weights(self, version: int) -> None:
        if version == self.version:
            return
        # A server that has restarted may have other settings, and is checked as a new one is.
        lost_by_rank = self.ranks.gather([server.has_lost_weights for server in self.servers])
        for number, checker in enumerate(self._checkers):
            if any(lost[number] for lost in lost_by_rank):
                checker.start_again()
        earlier = self._weights
        self._weights = self._publish(version)
        for server in self.servers:
            server.expect(self._weights)
        self.ranks.on_first(partial(self._send, earlier))
        self.version = version

    def close(self) -> None:
        super().close()
        if self._weights and self.ranks.index == 0:
            self._discard(self._weights)
        self._weights = None
        self.version = -1

    def _publish(self, version: int) -> Weights:
        """Write the weights where the servers can read them, unless the servers were started on these weights."""
        is_adapter = isinstance(self.policy.model, PeftModel)
        if not is_adapter and version == 0 and self.ranks.on_first(partial(self.started_on, self.policy.source)):
            return Weights(AS_STARTED, None)
        label = f"{self._name}-{version}"
        folder = Path(self.settings.weights_dir or tempfile.gettempdir(), label).expanduser().resolve()
        gathered = gather_weights(self.policy)
        self.ranks.on_first(partial(write_weights, self.policy, gathered, folder))
        has_experts = is_adapter and bool(getattr(self.policy.model.active_peft_config, "target_parameters", None))
        return Weights(label, folder, is_adapter, has_experts)

    def _send(self, earlier: Weights | None) -> None:
        with ThreadPoolExecutor(len(self.servers)) as pool:
            list(pool.map(Server.provide, self.servers))
        if earlier:
            self._discard(earlier)
        plain = Decoding(self.decoding.temperature or 1.0, None, None, frozenset())
        for server, checker in zip(self.servers, self._checkers, strict=True):
            if not checker.is_done:
                checker.check(partial(self.sample_on, server, plain))

    def _discard(self, weights: Weights) -> None:
        for server in self.servers:
            server.forget(weights)
        if weights.folder:
            remove(weights.folder)
