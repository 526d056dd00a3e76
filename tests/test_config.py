"""Settings that do nothing, and those that may change when a run is resumed."""

import pytest

from ppo_lightning import PPOConfig, RewardConfig, SFTConfig
from ppo_lightning.config.changes import algorithm_changes


@pytest.mark.parametrize(
    ("schema", "values", "named"),
    [
        (PPOConfig, {"optim": {"final_lr_share": 0.5}}, "optim.final_lr_share"),
        (SFTConfig, {"data": {"val": "rows.csv", "val_size": 3}}, "data.val_size"),
        (SFTConfig, {"sft": {"samples": 0}, "sampling": {"temperature": 0.5}}, "sampling"),
        (SFTConfig, {"model": {"dtype": "bfloat16"}}, "model.dtype"),
        (PPOConfig, {"critic": {"kind": "separate"}, "ppo": {"value_coef": 1}}, "ppo.value_coef"),
        (RewardConfig, {"hardware": {"max_rows": 3}}, "hardware.max_rows"),
    ],
)
def test_setting_without_effect_gets_a_note(schema, values, named):
    (note,) = schema(**values).idle_settings()
    assert named in note and not list(schema().idle_settings())


def test_a_moved_file_changes_no_algorithm_but_a_key_that_begins_alike_does():
    def settings(x):
        return {"data": {"val": x, "val_size": x}, "critic": {"name": x}, "hardware": {"max_rows": x}}

    assert algorithm_changes(settings(1), settings(2)) == ["data.val_size=2 (was 1)"]
