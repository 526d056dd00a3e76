"""Time steps of SFT, reward training or DPO on distilgpt2, here and in the newest TRL, on the same rows.

The file has Alpaca rows for `sft`, and `chosen` and `rejected` transcripts for the others. Rows over the length
limit are left out first, since the two would cut them differently.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import takewhile
from pathlib import Path
from typing import Any

MODEL, BATCH, LONGEST = "distilbert/distilgpt2", 4, 128
STEPS = {"sft": 50, "reward": 50, "dpo": 25}
CLASSES = {"sft": "SFT", "reward": "Reward", "dpo": "DPO"}
"""How the names of a stage's classes begin, here and in TRL."""
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def rows_of(stage: str, path: Path) -> list[dict[str, str]]:
    from transformers import AutoTokenizer

    text, tokenizer = path.read_text(), AutoTokenizer.from_pretrained(MODEL)
    if stage == "sft":
        rows = [{"prompt": f"{x['instruction']}\n{x['input']}\n", "completion": x["output"]} for x in json.loads(text)]
        return [row for row in rows if len(tokenizer.encode("".join(row.values()))) < LONGEST - 1][: 25 * BATCH]
    rows = [{side: row[side] for side in ("chosen", "rejected")} for row in map(json.loads, text.splitlines())]
    rows = [row for row in rows if row["chosen"] != row["rejected"]]
    rows = [row for row in rows if max(len(tokenizer.encode(x)) for x in row.values()) < LONGEST - 1][: 25 * BATCH]
    return [*map(with_a_prompt, rows)] if stage == "dpo" else rows


def with_a_prompt(pair: dict[str, str]) -> dict[str, str]:
    """Part two transcripts after their last shared `Assistant:`. Each trainer would choose another place."""
    shared = takewhile(lambda both: both[0] == both[1], zip(*pair.values(), strict=False))
    border = pair["chosen"].rindex("Assistant:", 0, len([*shared])) + len("Assistant:")
    return {"prompt": pair["chosen"][:border], **{side: text[border:] for side, text in pair.items()}}


def ours(stage: str, path: Path) -> float:
    import ppo_lightning  # isort: skip - before torch is first used, as in the commands
    from lightning import Trainer
    from lightning.pytorch.callbacks import Timer

    schema, module = (getattr(ppo_lightning, CLASSES[stage] + kind) for kind in ("Config", "Module"))
    config = schema(batch_size=BATCH, adapter={"kind": "none"}, data={"val_size": 0, "chat_template": False})
    trainer = Trainer(max_steps=STEPS[stage], devices=1, limit_val_batches=0, callbacks=[timer := Timer()], **QUIET)
    trainer.fit(module(config), datamodule=ppo_lightning.DataModule(config, rows_of(stage, path)))
    return timer.time_elapsed("train")


def theirs(stage: str, path: Path) -> float:
    import torch
    import trl
    from datasets import Dataset

    plain: dict[str, Any] = {"bf16": False, "gradient_checkpointing": False, "use_cpu": not torch.cuda.is_available()}
    plain |= {
        "max_steps": STEPS[stage],
        "per_device_train_batch_size": BATCH,
        "save_strategy": "no",
        "report_to": "none",
    }
    schema, kind = (getattr(trl, CLASSES[stage] + kind) for kind in ("Config", "Trainer"))
    with tempfile.TemporaryDirectory() as folder:
        trainer = kind(MODEL, args=schema(folder, **plain), train_dataset=Dataset.from_list(rows_of(stage, path)))
        for layer in trainer.model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0  # As here.
        start = time.perf_counter()
        trainer.train()
    print("TRL", trl.__version__)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STEPS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(f"{theirs(options.stage, options.file):.1f} s")
        return
    from compare import peer_python

    peer = peer_python("newest")
    print(f"ppo_lightning\n{ours(options.stage, options.file):.1f} s", flush=True)
    subprocess.run([peer, *sys.argv, "--as-peer"], check=True)


if __name__ == "__main__":
    main()
