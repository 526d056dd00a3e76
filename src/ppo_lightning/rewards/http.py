"""`reward=http`: a server that scores batches, in the protocol of OpenRLHF's remote reward model."""

import os
from collections.abc import Sequence
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

from ppo_lightning.config.rewards import HttpReward
from ppo_lightning.data.record import Record
from ppo_lightning.errors import UserError
from ppo_lightning.models.loading import Placement
from ppo_lightning.retries import FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, TRANSIENT_STATUSES
from ppo_lightning.rewards.answers import by_row
from ppo_lightning.rewards.conventions import OPENRLHF, Sample
from ppo_lightning.rewards.function import reference_note
from ppo_lightning.rewards.term import Misfit, RewardTerm, column_value

FIELDS = {"query": "queries", "prompts": "prompts", "labels": "labels"}
"""Each field of a request, with the argument of an OpenRLHF function that it holds."""


class Http(RewardTerm[HttpReward]):
    def __init__(self, settings: HttpReward, placement: Placement) -> None:
        super().__init__(settings, placement)
        self._column, self._session = settings.column, requests.Session()
        retry = Retry(
            settings.retries,
            allowed_methods=["POST"],
            status_forcelist=TRANSIENT_STATUSES,
            backoff_factor=FIRST_PAUSE_SECONDS,
            backoff_max=LONGEST_PAUSE_SECONDS,
            raise_on_status=False,
        )
        self._session.mount(settings.url, HTTPAdapter(max_retries=retry))
        if variable := settings.key_variable:
            if not (key := os.environ.get(variable, "").strip()):
                raise UserError(f"reward.key_variable names {variable}, which is empty. Put the key in it.")
            self._session.headers["Authorization"] = f"Bearer {key}"

    def prepare(self, prompts: Sequence[Record]) -> list[str]:
        self._column = self._column or OPENRLHF.reference_column(prompts)
        return [*super().prepare(prompts), reference_note("labels", self._column)]

    def check(self, record: Record) -> None:
        if self._column:
            column_value(record, self._column)

    def __call__(self, records: Sequence[Record]) -> list[Any]:
        samples = [Sample(record, self.run, self._column) for record in records]
        answer = self._post({field: list(map(OPENRLHF.arguments[name], samples)) for field, name in FIELDS.items()})
        if isinstance(answer, dict) and answer.get("error") and "rewards" not in answer:
            raise UserError(f"{self.settings.url} answered with the error {answer['error']!r:.200}. Check the server.")
        if not isinstance(answer, dict) or "rewards" not in answer:
            raise Misfit(f'{self.settings.url} does not answer like {{"rewards": [0.5, 1.0]}}. Check reward.url.')
        # For a batch of one, OpenRLHF's server may give the number alone.
        rewards = answer["rewards"] if isinstance(answer["rewards"], list) else [answer["rewards"]]
        return by_row(answer | {"rewards": rewards}, len(records), "server")

    def _post(self, request: dict[str, Any]) -> Any:
        url = self.settings.url
        try:
            response = self._session.post(url, json=request, timeout=self.settings.timeout, allow_redirects=False)
        except requests.RequestException as error:
            raise UserError(
                f"{url} gave no reply ({type(error).__name__}). Check that the server runs, or raise reward.timeout."
            ) from None
        if response.status_code != requests.codes.ok:
            key = str(self._session.headers.get("Authorization", "")).removeprefix("Bearer ")
            detail = response.text.replace(key, "<key>") if key else response.text
            raise UserError(
                f"{url} answered {response.status_code} {response.reason}: {detail!r:.200}. "
                "Check the server and reward.url."
            )
        try:
            return response.json()
        except ValueError:
            return None
