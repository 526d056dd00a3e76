"""Tool calls in SFT and reward data."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.episodes.playing import call, with_tools
from tests.helpers import write_jsonl

ADD = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}
QUESTION, ANSWER = {"role": "user", "content": "2+3"}, {"role": "assistant", "content": "five"}


def openai(arguments='{"a": 2, "b": 3}'):
    calls = [{"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}]
    turns = [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "5"},
    ]
    return {"messages": [QUESTION, *turns, ANSWER], "tools": [{"type": "function", "function": ADD}]}


def sharegpt():
    said = {
        "human": "2+3",
        "function_call": '{"name": "add", "arguments": {"a": 2, "b": 3}}',
        "observation": "5",
        "gpt": "five",
    }
    return {"conversations": [{"from": who, "value": text} for who, text in said.items()], "tools": json.dumps([ADD])}


def earlier_openai():
    turns = [
        {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 2, "b": 3}'}},
        {"role": "function", "content": 5},
    ]
    return {"messages": [QUESTION, *turns, ANSWER], "functions": [ADD]}


@pytest.fixture
def preview(command, model):
    def run(data, *settings, stage="sft", fails=False):
        data = data if isinstance(data, str) else write_jsonl(Path("rows.jsonl"), data)
        name = model(chat=True, max_position_embeddings=1024)
        said = command(
            "preview",
            f"stage={stage}",
            f"model.name={name}",
            f"data.train={data}",
            "format=jsonl",
            *settings,
            fails=fails,
        )
        return said.err if fails else [*map(json.loads, said.out.splitlines())]

    return run


def marked(example):
    return "".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in example["pieces"])


@pytest.mark.parametrize("row", [openai(), openai({"a": 2, "b": 3}), sharegpt(), earlier_openai()])
def test_calls_are_targets_and_replies_never(preview, row):
    Path("chat.jinja").write_text(with_tools("<tool_call>{{ c | tojson }}</tool_call>"))
    (own,), (stated,) = preview([row], "data.chat_template=chat.jinja"), preview([row])
    turns = f"2+3<|end|>\n<|start|>assistant\n⟦{call()}<|end|>⟧\n<|start|>%s<|end|>\n<|start|>assistant\n⟦five<|end|>⟧"
    assert marked(own) == "<|start|>tools\nadd<|end|>\n<|start|>user\n" + turns % "tool\n5"
    assert marked(stated).endswith(turns % "user\n<tool_response>5</tool_response>") and json.dumps(ADD) in marked(
        stated
    )


def test_parquet_gives_no_call_the_arguments_of_another(preview):
    rows = [openai({"a": 2, "b": 3}), openai({"c": 1})]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    assert [*map(marked, preview("rows.parquet"))] == [*map(marked, preview(rows))]


def test_window_never_begins_with_a_tools_reply(preview):
    row = openai() | {"tools": None}
    examples = preview([row | {"messages": row["messages"] * 3}], "data.max_length=260")
    assert len(examples) > 1 and all(marked(example).startswith("<|start|>user\n2+3") for example in examples)


def test_pair_may_differ_in_its_call_alone(preview):
    right, wrong = (openai(arguments)["messages"][1:2] for arguments in ('{"a": 2, "b": 3}', '{"a": 9}'))
    (pair,) = preview([{"prompt": [QUESTION], "chosen": right, "rejected": wrong, "tools": [ADD]}], stage="reward")
    assert pair["chosen"] == call() and call() in pair["chosen_text"] and '{"a": 9}' in pair["rejected_text"]
    assert json.dumps(ADD) in pair["chosen_text"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (openai("{a: 2"), "arguments is not valid JSON"),
        (openai("[2]"), "is not of the form"),
        (openai() | {"tools": ["add"]}, "a tool is not"),
    ],
)
def test_broken_call_is_refused_with_its_line(preview, row, message):
    assert message in (said := preview([row], fails=True)) and "line 1" in said
