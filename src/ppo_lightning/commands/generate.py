"""`ppo-generate`"""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ppo_lightning.commands.app import Values, name_run_as_model, parse_tool, run_command
from ppo_lightning.commands.outputs import new_data_file
from ppo_lightning.config.commands import GenerateConfig
from ppo_lightning.files import write_rows
from ppo_lightning.seeding import derive_seed
from ppo_lightning.terminal import printable, stdout

if TYPE_CHECKING:
    from ppo_lightning.generation.sampler import Sampler

log = logging.getLogger(__name__)


def main() -> None:
    run_command("generate", _generate)


def _generate(values: Values, given: list[str]) -> None:
    unused = ("data.val", "data.val_size", "data.every_turn", "data.score_map")
    config = parse_tool(GenerateConfig, values, given, unused)
    name_run_as_model(config, given)
    output = new_data_file(config.output, config.data.train, "generated")

    from ppo_lightning.commands.devices import inference_placement
    from ppo_lightning.commands.preflight import warn_of_another_format
    from ppo_lightning.data.source import DataReader
    from ppo_lightning.generation.sampler import builtin_sampler
    from ppo_lightning.models.policy import load_policy
    from ppo_lightning.pretrained import locate_model

    source = locate_model(config.model)
    reader = DataReader.for_prompts(config.data, source, config.sampling.max_new_tokens)
    read = [(record.row, examples[0].item if examples else None) for record, examples in reader.examples("data.train")]
    log.info("%s", reader.accounts[0])
    warn_of_another_format(config.model.name, reader.formatter.format)
    if taken := next((row for row, _ in read if config.column in row.fields), None):
        raise taken.error(f"there is a column {config.column} already. Set column to another name.")
    placement = inference_placement(config.model, config.hardware)
    sampler = builtin_sampler(load_policy(source, placement), reader.formatter, config.sampling)
    texts = _completions(sampler, [prompt for _, prompt in read], config.seed, sampler.engine.requests_at_once)
    write_rows(output, (row.fields | {config.column: text} for (row, _), text in zip(read, texts, strict=True)))
    stdout.print(printable(f"Wrote {len(read):,} rows to {output}"))


def _completions(sampler: "Sampler[Any]", prompts: list[Any], seed: int, size: int) -> Iterator[str | None]:
    """Yield each prompt's completion, and None for a row that was dropped. `size` rows are sampled at a time."""
    from tqdm import tqdm

    with tqdm(total=len(prompts), unit=" rows", delay=2, leave=False) as bar:
        for first in range(0, len(prompts), size):
            rows = range(first, min(first + size, len(prompts)))
            kept = [row for row in rows if prompts[row]]
            own, seeds = [prompts[row] for row in kept], [derive_seed(seed, "generate", row) for row in kept]
            done = sampler.sample([prompt.ids for prompt in own], seeds, [prompt.is_unfinished for prompt in own])
            texts = {row: completion.text for row, completion in zip(kept, done, strict=True)}
            yield from map(texts.get, rows)
            bar.update(len(rows))
