"""Rewards as users write them, right and wrong."""


def variety(completions):
    return [len(set(str(text))) / 10 for text in completions]


def length(prompts, completions, **columns):
    return [float(len(text)) for text in completions]


def raises(completions):
    raise KeyError("no such key")


def raises_lazily(completions):
    return (1 / 0 for _ in completions)


def not_a_number(completions):
    return [float("nan")] * len(completions)


def too_few(completions):
    return [1.0]


class FailsLater:
    """Scores the first validation and two steps."""

    calls = 0

    def __call__(self, completions):
        self.calls += 1
        return variety(completions) if self.calls <= 3 else not_a_number(completions)
