"""Run each page's commands in order. Tiny models stand in for the Hub's, in local folders of the same names."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, code_block, slow, write_files_of, write_jsonl

SAMPLES = ROOT / "src/ppo_lightning/samples"
FILES = {
    "prompts.csv": "medical.csv",
    "medquad.csv": "medical.csv",
    "chats.json": "assistant.json",
    "pairs.jsonl": "preferences.jsonl",
    "log.csv": "chat_log.csv",
    "chinese.json": "reference_answers.json",
    "sentences.jsonl": "citations.jsonl",
    "held_out.jsonl": "citations.jsonl",
}
LANGUAGE_MODELS = ["distilbert/distilgpt2", "openai-community/gpt2"]
LANGUAGE_MODELS += [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
CLASSIFIERS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("negative", "positive"),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("score",),
    "sentence-transformers/all-MiniLM-L6-v2": ("score",),
    "facebook/bart-large-mnli": ("contradiction", "entailment"),
    "runs/intent": ("background", "method", "result"),
}
PPO = ["ppo.rollout_size=2", "ppo.minibatch_size=2", "sampling.max_new_tokens=3", "sampling.lowest_limit=null"]


def commands_of(page):
    """Return the page's commands, except those that need a server. tests/engines covers those."""
    text = "".join(re.findall("```bash\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    lines = text.replace("\\\n", "").replace("python train.py", "ppo-train").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("ppo-") and ".url=" not in line]


def at_toy_size(name, arguments):
    """Return the overrides that make a command quick."""
    if name == "dialogues":
        return ["dialogues=1", "sampling.max_new_tokens=3"]
    if name != "train":
        return []
    small = ["max_steps=1", "data.val_size=2", "data.max_prompt_tokens=null"]
    if re.search(r"(stage=|experiment=\w+_)(sft|reward|dpo)", " ".join(arguments)):
        return [*small, "batch_size=2"]
    if any(argument.endswith(("_grpo", "rloo")) for argument in arguments):
        small.append("ppo.group_size=2")
    return [*small, *PPO]


PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", [page if page == "README.md" else slow(page) for page in PAGES if commands_of(page)])
def test_pages_commands_succeed(command, model, page, monkeypatch):
    folders = dict.fromkeys(LANGUAGE_MODELS, model("gpt2", max_position_embeddings=1024))
    for name, folder in (folders | {x: model("bert", labels=labels) for x, labels in CLASSIFIERS.items()}).items():
        shutil.copytree(folder, name)
    for name, sample in FILES.items():
        shutil.copy(SAMPLES / sample, name)
    write_jsonl(Path("medquad.jsonl"), csv.DictReader(Path("medquad.csv").read_text().lower().splitlines()))
    write_jsonl(Path("questions.jsonl"), json.loads(Path("chats.json").read_text()))
    Path("films.csv").write_text("title\nThe Long Winter\n")
    Path("secrets.csv").write_text("secret\n" + "".join(f"{number}\n" for number in range(9)))
    Path("sums.csv").write_text("prompt,answer\n" + "".join(f"{number}+1=,{number + 1}\n" for number in range(9)))
    Path("questions.csv").write_text(Path("sums.csv").read_text().replace("prompt", "question"))
    write_files_of("docs/environments.md")
    write_files_of("docs/agents.md")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("my_reward.py").write_text(code_block("README.md", "python") + code_block("docs/rewards.md", "python"))
    Path("my_conf/reward").mkdir(parents=True)
    Path("my_conf/reward/brief.yaml").write_text(code_block("docs/rewards.md", "yaml"))
    Path("my_conf/experiment").mkdir()
    Path("my_conf/experiment/concise.yaml").write_text(code_block("docs/training.md", "yaml"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    for number, (program, *arguments) in enumerate(commands_of(page)):
        name = program.removeprefix("ppo-")
        overrides = at_toy_size(name, arguments)
        if name == "train" and "output_dir" not in " ".join(arguments):
            overrides.append(f"output_dir=run{number}")  # Runs that start in the same second would share a folder.
        result = command(name, *arguments, *overrides)
        assert "Traceback" not in result.err
        if "hardware.devices=4" in arguments:  # The ranks print from processes of their own.
            assert json.loads(Path(f"run{number}/summary.json").read_text())["world_size"] == 4
        else:
            assert name != "train" or "The model of step" in result.out
