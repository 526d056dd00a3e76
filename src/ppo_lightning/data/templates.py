"""`data.template`: the user's Jinja, which builds a prompt from a row."""

import os
from pathlib import Path

from jinja2 import StrictUndefined, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ppo_lightning.data.rows import MISSING, Row, lookup
from ppo_lightning.errors import UserError


class PromptTemplate:
    def __init__(self, text: str, key: str = "data.template") -> None:
        environment = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
        try:
            self.fields = meta.find_undeclared_variables(environment.parse(text))
            self._template = environment.from_string(text)
        except TemplateSyntaxError as error:
            raise UserError(f"{key}, line {error.lineno}: {error.message} Mend its Jinja syntax.") from None
        self.text, self.key = text, key

    @classmethod
    def from_setting(cls, setting: str, key: str = "data.template") -> "PromptTemplate":
        """Take Jinja text, or the path of a file of it. A file's last line break is its editor's, and is left out."""
        if os.path.isfile(setting):  # noqa: PTH113 - Path.is_file raises on text that is too long to be a path
            return cls(Path(setting).read_text(encoding="utf-8-sig").removesuffix("\n"), key)
        if "{{" not in setting and "{%" not in setting:
            raise UserError(f"{key}={setting} is not a file, and uses no field. Write one as {{{{ name }}}}.")
        return cls(setting, key)

    def render(self, row: Row) -> str:
        values = {name: value for name in self.fields if (value := lookup(row.fields, name)) is not MISSING}
        try:
            return self._template.render(values)
        except Exception as error:
            raise row.error(f"{self.key} failed: {error}. The row has: {', '.join(row.fields)}.") from None
