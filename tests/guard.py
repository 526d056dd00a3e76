"""Check that a change to the code leaves the numbers of training as they were.

`make guard BASE=COMMIT` trains tiny runs of every stage with that commit's source and with the working tree's, and
compares their metrics, samples and weights. The runs use only the command line, so any two versions can be compared.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from ppo_lightning.commands import train
from tests import tiny

REWARDS = Path(__file__).parent / "example_rewards.py"
TOLERANCE = {"atol": 2e-5, "rtol": 1e-4}
PROMPTS = ["a", "the film was good", "the story is very dull and a cat", "yes no", "it is a dog", "the plot", "no"]

SIZES = "ppo.rollout_size=8 ppo.minibatch_size=4 ppo.epochs=2 sampling.max_new_tokens=8 data.train=prompts.txt"
REWARD = f"reward=function reward.function={REWARDS}:variety"
PPO = f"model.name=llama {SIZES} {REWARD}"
GAME = f"model.name=chat {SIZES} env=python env.factory=ppo_lightning.recipes.guess:Guess env.max_turns=3 {REWARD}"
RESAMPLING = f"model.name=llama {SIZES} reward=regex reward.pattern=[a-c] ppo.advantage=grpo ppo.resample_rounds=2"
PAIRS = "model.name=llama data.train=pairs.jsonl batch_size=4"
RUNS = {
    "sft": "stage=sft model.name=gpt2 data.train=answers.jsonl batch_size=4 sampling.max_new_tokens=4",
    "reward": f"stage=reward {PAIRS}",
    "dpo": f"stage=dpo {PAIRS}",
    "ppo": PPO,
    "ppo_options": f"{PPO} adapter=none critic=separate ppo.scale_reward=true ppo.reward_clip=1 ppo.entropy_coef=0.01 "
    "ppo.kl.target=1 sampling.top_p=0.9 mix.train=answers.jsonl critic.warmup_steps=1 ppo.average_by=sequence",
    "ppo_bf16": f"{PPO} hardware.precision=bf16",
    "rloo": f"{PPO} ppo.advantage=rloo ppo.loss=cispo hardware.max_rows=3",
    "resampling": RESAMPLING,
    "overlap": f"{PPO} ppo.staleness=1",
    "overlap_resampling": f"{RESAMPLING} ppo.staleness=1",
    "episodes": f"{GAME} ppo.turn_gamma=0.9",
    "episodes_few_slots": f"{GAME} hardware.max_rows=3 ppo.staleness=1",
    "ddp": f"{PPO} hardware=ddp ppo.staleness=1",
    "fsdp": f"{GAME} hardware=fsdp",
}


def write_inputs():
    tiny.save("gpt2", "gpt2")
    tiny.save("llama", "llama")
    tiny.save("chat", "llama", tiny.tokenizer("<s> $A", tiny.CHATML), max_position_embeddings=1024)
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    answers = [{"prompt": prompt, "completion": f" {prompt} is good"} for prompt in PROMPTS]
    pairs = [{"prompt": prompt, "chosen": " good film", "rejected": " bad"} for prompt in PROMPTS]
    for name, rows in {"answers": answers, "pairs": pairs}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def record(names):
    """Train in the current folder."""
    torch.set_num_threads(1)
    write_inputs()
    for name in names:
        common = "max_steps=3 data.val_size=2 optim.lr=1e-3 logger=none"
        sys.argv = ["ppo-train", *RUNS[name].split(), *common.split(), f"output_dir=run_{name}"]
        train.main()


def numbers_of(run):
    """Return what a run has computed, without its timings."""
    from tests.helpers import checkpoint  # It imports today's names, which the source that records may lack.

    numbers = {}
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        untimed = {name: x for name, x in line.items() if not name.startswith(("time/", "tokens/per_s"))}
        numbers |= {f"{name} at step {line['step']}": torch.tensor(float(x)) for name, x in untimed.items()}
    numbers |= load_file(next((run / "model").glob("*model.safetensors")))
    # Sorted, so that the comparison survives a change of the weights' names.
    trained = checkpoint(run)["state_dict"].values()
    numbers["the checkpoint's weights"] = torch.cat([x.flatten().float() for x in trained]).sort().values
    return numbers


def texts_of(run):
    samples = map(json.loads, (run / "samples.jsonl").read_text().splitlines())
    return [(sample["prompt"], sample["completion"], sample["finish"]) for sample in samples]


def compare(before, after, names):
    """Print each run's largest difference, and return whether all are within rounding."""
    holds = True
    for name in names:
        runs = [Path(folder, f"run_{name}") for folder in (before, after)]
        old, new = map(numbers_of, runs)
        shared = old.keys() & new.keys()
        faults = sorted(old.keys() ^ new.keys())
        faults += sorted(key for key in shared if not torch.allclose(old[key], new[key], **TOLERANCE))
        if texts_of(runs[0]) != texts_of(runs[1]):
            faults.insert(0, "the samples")
        largest = max((old[key] - new[key]).abs().max() for key in shared)
        print(f"{name:20} largest difference {largest:.1e}", *(["DIFFERS in", *faults[:3]] if faults else []), sep="  ")
        holds = holds and not faults
    return holds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compare", nargs=2, metavar="FOLDER", help="without it, record runs in the current folder")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=[*RUNS])
    options = parser.parse_args()
    if options.compare:
        sys.exit(not compare(*options.compare, options.only))
    record(options.only)
