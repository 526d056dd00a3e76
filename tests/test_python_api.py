"""The modules under a user's own Trainer."""

import datasets
import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppo_lightning
from ppo_lightning import DataModule, PPOConfig, PPOModule, SFTConfig, SFTModule
from ppo_lightning.errors import UserError
from tests.helpers import RAGGED, fit, ppo_module, variety

SMALL = {"ppo": {"rollout_size": 4}, "sampling": {"max_new_tokens": 4}}


def test_public_names_stay():
    assert set(ppo_lightning.__all__) >= {"DataModule", "PPOConfig", "PPOModule", "Reward", "SFTModule", "RewardModule"}
    assert all(getattr(ppo_lightning, name) for name in ppo_lightning.__all__)


@pytest.mark.parametrize("rows", [RAGGED, datasets.Dataset.from_dict({"prompt": RAGGED})], ids=["list", "Dataset"])
def test_rows_in_memory_train_with_the_users_callbacks_and_logger_and_resume(model, rows):
    config = PPOConfig(model={"name": model()}, **SMALL)

    def train(steps, resume=None):
        saver = ModelCheckpoint("saved", every_n_train_steps=1, save_top_k=-1, filename="{step}")
        callbacks, module = [saver, EarlyStopping("val/reward", mode="max", patience=9)], PPOModule(config, variety)
        trainer = Trainer(max_steps=steps, accelerator="cpu", callbacks=callbacks, logger=CSVLogger("logs"))
        trainer.fit(module, datamodule=DataModule(config, rows), ckpt_path=resume)
        return module

    whole, resumed = train(4), train(4, "saved/step=3.ckpt")
    assert resumed.samples == whole.samples and {sample["prompt"] for sample in whole.samples} <= {*RAGGED}
    assert "reward/mean" in (whole.trainer.logger.experiment.metrics_keys)


@pytest.mark.parametrize("settings", [{"adapter": {"kind": "none"}}, {"critic": {"kind": "separate"}}])
def test_loaded_model_trains_as_its_folder_does_and_stays_as_it_was(model, settings):
    lm, tokenizer = AutoModelForCausalLM.from_pretrained(model()), AutoTokenizer.from_pretrained(model())
    before, results = lm.lm_head.weight.clone(), []
    for name, loaded in ((model(), {}), ("unused", {"model": lm, "tokenizer": tokenizer})):
        config = PPOConfig(model={"name": name}, **SMALL, **settings)
        results.append(module := PPOModule(config, variety, **loaded))
        Trainer(max_steps=2, accelerator="cpu", logger=False).fit(module, datamodule=DataModule(config, RAGGED))
    assert results[0].samples == results[1].samples and torch.equal(lm.lm_head.weight, before)
    results[1].export("mine", merged=True)
    assert AutoModelForCausalLM.from_pretrained("mine").config.model_type == "gpt2"


def test_sft_takes_a_loaded_model_and_lists_of_messages(model):
    config, turns = SFTConfig(), [{"role": "user", "content": "a"}, {"role": "assistant", "content": "cat"}]
    module = SFTModule(config, model=AutoModelForCausalLM.from_pretrained(model()))
    Trainer(max_steps=1, accelerator="cpu", logger=False).fit(module, datamodule=DataModule(config, [turns]))
    assert module.validation_metrics["val/loss"] > 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"precision": "bf16-true"}, "would not be float32"),
        ({"accumulate_grad_batches": 2}, "ppo.minibatch_size"),
        ({"gradient_clip_val": 1}, "optim.max_grad_norm"),
    ],
)
def test_trainer_setting_that_would_break_the_algorithm_is_refused(model, prompts, options, reason):
    with pytest.raises(Exception, match=reason):
        fit(ppo_module(model(), prompts), 1, **options)


def test_a_class_is_a_reward_as_it_is_on_the_command_line(model, prompts):
    class Seven:
        def __call__(self, completions):
            return [7] * len(completions)

    assert fit(ppo_module(model(), prompts, Seven), 1).column("reward/mean") == [7]


def test_quantization_of_a_loaded_model_is_refused(model):
    with pytest.raises(UserError, match=r"model\.quantization"):
        PPOModule(PPOConfig(model={"quantization": "nf4"}), model=AutoModelForCausalLM.from_pretrained(model()))


def test_sft_samples_as_many_as_asked_for_beyond_one_validation_batch(model):
    config = SFTConfig(model={"name": model()}, sft={"samples": 66}, sampling={"max_new_tokens": 1})
    module, rows = SFTModule(config), [{"prompt": f"a {number}", "completion": " cat"} for number in range(70)]
    Trainer(max_steps=1, accelerator="cpu", logger=False).fit(module, datamodule=DataModule(config, rows[:16], rows))
    assert len(module.samples) == 66
