"""Time one PPO step on a fixed workload, and print one line of JSON.

    python benchmarks/step.py short [--prompts FILE] [--steps N]

The first step warms up and is not counted. The reward costs nothing.
"""

import argparse
import json
import logging
import random
import resource
import tempfile
import warnings
from pathlib import Path
from statistics import mean
from typing import Any

from lightning import Callback, Trainer

from ppo_lightning import DataModule, PPOConfig, PPOModule

LORA = {"kind": "lora", "r": 16, "alpha": 32, "target_modules": ["q_proj", "v_proj"]}
SMOLLM2 = {"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "adapter": LORA}
WORKLOADS: dict[str, dict[str, Any]] = {
    "short": {
        "model": {"name": "distilbert/distilgpt2"},
        "adapter": {"kind": "none"},
        "ppo": {"rollout_size": 32, "minibatch_size": 8, "epochs": 4},
        "sampling": {"max_new_tokens": 24, "stop_at_eos": False},
    },
    "chat": {
        **SMOLLM2,
        "ppo": {"rollout_size": 16, "minibatch_size": 4, "epochs": 4},
        "sampling": {"max_new_tokens": 96},
    },
    "long": {
        **SMOLLM2,
        "ppo": {"rollout_size": 4, "minibatch_size": 2, "epochs": 4},
        "sampling": {"max_new_tokens": 50, "stop_at_eos": False},
    },
}
SAMPLES = Path(__file__).parent.parent / "src" / "ppo_lightning" / "samples"


def own_prompts(workload: str) -> list[str]:
    """Return a rollout's prompts: a few words each, ragged requests, or about 550 words each."""
    if workload == "short":
        return (SAMPLES / "reviews.txt").read_text().splitlines()[:32]
    rows = map(json.loads, (SAMPLES / "citations.jsonl").read_text().splitlines())
    words = " ".join(dict.fromkeys(row["cited_paper_content"]["abstract"] for row in rows)).split()
    chance = random.Random(0)
    sizes = [550] * 4 if workload == "long" else [round(8 * 1.18**n) for n in range(16)]
    texts = (" ".join(words[(start := chance.randrange(len(words) - size)) : start + size]) for size in sizes)
    return [f"<|im_start|>user\nSum this up: {text}<|im_end|>\n<|im_start|>assistant\n" for text in texts]


class Timings(Callback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self.steps.append({name: x for name, x in outputs["metrics"].items() if name.startswith(("time/", "tokens/"))})


def measure(workload: str, prompts: list[str], steps: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "prompts.json")).write_text(json.dumps(prompts))
        data = {"train": str(path), "chat_template": False, "val_size": 0}
        config, timings = PPOConfig(**WORKLOADS[workload], data=data, optim={"lr": 1e-5}), Timings()
        module = PPOModule(config, lambda completions: [len(set(text.split())) for text in completions])
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = Trainer(max_steps=steps + 1, devices=1, limit_val_batches=0, callbacks=[timings], **quiet)
        trainer.fit(module, datamodule=DataModule(config))
    means = {name: round(mean(step[name] for step in timings.steps[1:]), 2) for name in timings.steps[0]}
    return {"workload": workload, **means, "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--prompts", type=Path, help="JSON Lines with a `prompt` each, in place of the built-in ones")
    parser.add_argument("--steps", type=int, default=2, help="how many steps are timed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    prompts = own_prompts(options.workload)
    if options.prompts:
        prompts = [json.loads(line)["prompt"] for line in options.prompts.read_text().splitlines()][: len(prompts)]
    print(json.dumps(measure(options.workload, prompts, options.steps)))


if __name__ == "__main__":
    main()
