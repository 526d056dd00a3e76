"""The three PPO steps that are timed. Peers import this too, so it needs only the standard library."""

import json
import random
import resource
import sys
from pathlib import Path
from typing import Any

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


def read_prompts(workload: str, folder: str | None) -> list[str]:
    """Return those in `folder`/WORKLOAD.jsonl, or the built-in ones."""
    if not folder:
        return own_prompts(workload)
    lines = Path(folder, f"{workload}.jsonl").read_text().splitlines()
    return [json.loads(line)["prompt"] for line in lines[: WORKLOADS[workload]["ppo"]["rollout_size"]]]


def peak_mib() -> int:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() >> 20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
