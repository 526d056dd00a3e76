"""What became of a source's files, rows and columns."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Account:
    source: str
    max_length: int | None
    files: int = 0
    files_left_out: list[str] = field(default_factory=list)
    read: int = 0
    truncated: int = 0
    split: int = 0
    unspaced: int = 0
    """Rows whose plain prompt runs into the completion."""
    special: int = 0
    first_special: str = ""
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: dict[str, str] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)

    def drop(self, reason: str, where: str) -> None:
        self.dropped[reason] += 1
        self.first_dropped.setdefault(reason, where)

    def __str__(self) -> str:
        parts = [f"{self.read:,} rows read" + (f" from {self.files} files" if self.files > 1 else "")]
        parts.append(f"{self.truncated:,} cut" + (f" to {self.max_length:,} tokens" if self.truncated else ""))
        if self.split:
            parts.append(f"{self.split:,} split into several")
        parts.append(f"{self.dropped.total():,} dropped")
        lines = [f"{self.source}: {', '.join(parts)}"]
        lines += [f"{n:,} with {why} (first: {self.first_dropped[why]})" for why, n in self.dropped.items()]
        if self.unspaced:
            lines.append(
                f"{self.unspaced:,} have no space between prompt and completion. "
                "If they need one, begin the completion with it, or set data.chat_template=true"
            )
        if self.special:
            lines.append(
                f"{self.special:,} spell out a special token, which the model reads as that token and not as text "
                f"(first: {self.first_special}). Remove it or, if the text is formatted, set data.chat_template=false"
            )
        if self.files_left_out:
            lines.append(f"Files not read, since their names do not mark this split: {', '.join(self.files_left_out)}")
        if self.unused_columns:
            lines.append(f"Columns that the model does not see: {', '.join(self.unused_columns)}")
        return "\n  ".join(lines)
