"""Labels, filters and reasoning, as `ppo-preview` reads them."""

import json
from pathlib import Path

import pytest

from tests.helpers import write_jsonl

THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' and '</think>' not in m.content %}"
    "<think></think>{% endif %}{{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture
def preview(command, model):
    def run(stage, rows, *settings):
        data = write_jsonl(Path("rows.jsonl"), rows)
        said = command(
            "preview", f"stage={stage}", f"model.name={model()}", f"data.train={data}", "format=jsonl", *settings
        )
        return [*map(json.loads, said.out.splitlines())], said.err

    return run


def test_false_label_counts_beside_a_score(preview):
    rows = [{"prompt": "a", "completion": f" {label}", "label": label, "score": 1} for label in (True, False)]
    examples, said = preview("sft", rows)
    assert [x["completion"] for x in examples] == [" True"] and "a false label" in said


def test_score_map_takes_labels_that_are_stored_as_floats(preview):
    examples, _ = preview(
        "reward", [{"text": "a", "label": 0.0}, {"text": "b", "label": 1.0}], "data.score_map={0:1,1:0}"
    )
    assert [x["score"] for x in examples] == [1, 0]


def test_answers_with_a_list_of_scores_are_no_ranking(preview):
    examples, _ = preview("reward", [{"prompt": "a", "output": [" b", " c"], "scores": [1, 5]}])
    assert [x["score"] for x in examples] == [1, 5]


@pytest.mark.parametrize("expression", ["10 - 2 * n > 5", "meta.values", "len(prompt) < 2", "note is not None"])
def test_filter_reads_as_python_would(preview, expression):
    rows = [
        {"prompt": "a", "n": "1", "meta": {"values": 1}, "note": "x"},
        {"prompt": "bb", "n": "3", "meta": {"values": 0}, "note": None},
    ]
    assert [x["prompt"] for x in preview("ppo", rows, f"data.filter='{expression}'")[0]] == ["a"]


def test_filter_that_drops_nothing_says_so(preview):
    assert "keeps every row" in preview("ppo", [{"prompt": "a", "is_good": "no"}], "data.filter=is_good")[1]


def test_reasoning_never_follows_a_closed_think_section(preview):
    Path("chat.jinja").write_text(THINKING)
    settings, question = ["data.chat_template=chat.jinja"], {"role": "user", "content": "a"}
    (begun,), _ = preview("ppo", [{"prompt": [question, {"role": "assistant", "content": "<think>Let me"}]}], *settings)
    assert begun["text"].endswith("assistant\n<think>Let me")
    row = {"messages": [question, {"role": "assistant", "content": "<think>hm</think>4"}]}
    (example,), said = preview("sft", [row], *settings, "data.chat_template_kwargs.enable_thinking=false")
    assert "".join(text for text, _ in example["pieces"]).count("<think>") == 1 and "turns it off" in said
