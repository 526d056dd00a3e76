"""The settings of the commands other than `ppo-train`."""

from dataclasses import field
from typing import Literal

from ppo_lightning.config.base import Count, Natural, settings
from ppo_lightning.config.envs import CURIOUS_PERSON, EnvSettings
from ppo_lightning.config.groups import (
    DataSettings,
    EndpointSettings,
    HardwareSettings,
    ModelSettings,
    Rubric,
    SamplingSettings,
    SwitchOrFile,
    Variables,
)
from ppo_lightning.config.rewards import RewardErrorSettings, RewardSettings


@settings
class PreviewSettings:
    format: Literal["text", "jsonl"] = "text"
    """`jsonl` prints one record a line, and nothing else on standard output."""
    limit: Count | None = None
    """How many examples to show. `null` is 5 as text, and all as `jsonl`."""


@settings
class SamplingCommand:
    seed: Natural = 0
    """Decides every sample."""
    model: ModelSettings = field(default_factory=ModelSettings)
    hardware: HardwareSettings = field(default_factory=HardwareSettings)
    sampling: SamplingSettings = field(default_factory=lambda: SamplingSettings(max_new_tokens=128))


@settings
class GenerateConfig(SamplingCommand):
    run: str | None = None
    """A run folder, in place of `model.name`."""
    data: DataSettings = field(default_factory=DataSettings)
    output: str | None = None
    """The new `.jsonl` or `.json` file. `null` is `<data.train's name>_generated.jsonl` in the working folder."""
    column: str = "generated"
    """The new column."""


@settings
class ChatFormat:
    chat_template: SwitchOrFile = True
    """The file of a chat template to use in place of the model's own. `false` is as `chat_template=false`."""
    chat_template_kwargs: Variables = None
    """Variables for the chat template, such as `enable_thinking`."""


@settings
class ChatConfig(SamplingCommand):
    run: str | None = None
    """A run folder, in place of `model.name`."""
    system: str | None = None
    """The system message."""
    chat_template: bool = True
    """`true` holds a conversation. `false` has the model continue each line as plain text."""
    data: ChatFormat = field(default_factory=ChatFormat)
    env: EnvSettings | None = None

    @property
    def is_conversation(self) -> bool:
        return self.chat_template and self.data.chat_template is not False


@settings
class LabelConfig(SamplingCommand):
    sampling: SamplingSettings = field(default_factory=lambda: SamplingSettings(max_new_tokens=32, temperature=0))
    endpoint: EndpointSettings = field(default_factory=EndpointSettings)
    data: DataSettings = field(default_factory=DataSettings)
    rubric: Rubric = field(default_factory=Rubric)
    output: str | None = None
    """The new `.jsonl` or `.json` file. `null` is `<data.train's name>_labelled.jsonl` in the working folder."""


@settings
class PersonSettings:
    name: str | None = None
    """The model that plays the person, loaded here unless `person.endpoint.url` is set. `null` is the assistant."""
    endpoint: EndpointSettings = field(default_factory=EndpointSettings)
    instruction: str = CURIOUS_PERSON
    """Its system message."""


@settings
class DialoguesConfig(SamplingCommand):
    endpoint: EndpointSettings = field(default_factory=EndpointSettings)
    person: PersonSettings = field(default_factory=PersonSettings)
    data: DataSettings = field(default_factory=DataSettings)
    system: str | None = None
    """The assistant's system message."""
    dialogues: Count = 10
    """How many. With `data.train`, its prompts open them in turn; without, the person does."""
    turns: Count = 3
    """The assistant's turns in each."""
    memory: Count = 3
    """How many of the last exchanges each speaker remembers."""
    output: str | None = None
    """The new `.jsonl` or `.json` file. `null` is `dialogues.jsonl` in the working folder."""


@settings
class EvaluateConfig(SamplingCommand):
    """Whatever is not given on the command line is the run's own."""

    run: str
    """The folder of an SFT or PPO run."""
    data: DataSettings = field(default_factory=DataSettings)
    reward: RewardSettings | None = None
    env: EnvSettings | None = None
    reward_errors: RewardErrorSettings = field(default_factory=RewardErrorSettings)
    samples: Count = 1
    """Completions for each prompt and model."""
    output_dir: str | None = None
    """A new folder for the results. `null` is `evaluation` in the run folder, numbered if that exists."""


@settings
class ExportConfig:
    run: str
    """A checkpoint, or a run folder, which stands for the step that its `model/` holds."""
    output_dir: str | None = None
    """A new folder for the model. `null` is `export` in the run folder, numbered if that exists."""
    merged: bool | None = None
    """Add an adapter into the base weights. `false` writes it alone. `null` merges all but a soft prompt."""
    base: str | None = None
    """Where the run's starting model is now, if it has moved."""
