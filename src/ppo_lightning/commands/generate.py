"""`ppo-generate`"""

import logging
from itertools import islice
from pathlib import Path

from ppo_lightning.commands.app import Values, new_path, parse_tool, run_command
from ppo_lightning.config.commands import GenerateConfig
from ppo_lightning.errors import UserError
from ppo_lightning.files import json_line, replacing
from ppo_lightning.seeding import derive_seed
from ppo_lightning.terminal import printable, stdout

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 256


def main() -> None:
    run_command("generate", _generate)


def _generate(values: Values, given: list[str]) -> None:
    config = parse_tool(GenerateConfig, values, given, unused=("data.val", "data.val_size"))
    name = Path(str(config.data.train).removeprefix("sample:")).stem
    output = new_path(config.output, Path(f"{name}_generated.jsonl"), "output")
    if output.suffix != ".jsonl" or output.is_dir():
        raise UserError(f"output={output} will hold JSON Lines. Give a file name that ends in .jsonl.")

    from tqdm import tqdm

    from ppo_lightning.commands.devices import inference_placement
    from ppo_lightning.data.source import DataReader
    from ppo_lightning.models.policy import load_policy
    from ppo_lightning.pretrained import locate
    from ppo_lightning.rollout.sampler import Sampler

    source = locate(config.model.name)
    reader = DataReader.for_prompts(config.data, source, config.sampling.max_new_tokens)
    rows = [
        (record.row, [example.item.ids for example in examples]) for record, examples in reader.examples("data.train")
    ]
    log.info("%s", reader.accounts[0])
    if taken := next((row for row, _ in rows if config.column in row.fields), None):
        raise taken.error(f"there is a column {config.column} already. Set column to another name.")
    policy = load_policy(source, inference_placement(config.model, config.hardware))
    sampler = Sampler(policy, reader.formatter, config.sampling, config.hardware.max_rows)
    numbered = enumerate(rows)
    with replacing(output) as draft, draft.open("w", encoding="utf-8") as file, tqdm(total=len(rows), delay=2) as bar:
        while batch := list(islice(numbered, ROWS_AT_ONCE)):
            prompts = {number: ids for number, (_, kept) in batch for ids in kept}
            seeds = [derive_seed(config.seed, "generate", number) for number in prompts]
            texts = {n: done.text for n, done in zip(prompts, sampler.sample([*prompts.values()], seeds), strict=True)}
            file.writelines(json_line(row.fields | {config.column: texts.get(number)}) for number, (row, _) in batch)
            bar.update(len(batch))
    stdout.print(printable(f"Wrote {len(rows):,} rows to {output}"))
