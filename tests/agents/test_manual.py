"""The code in docs/agents.md: real frameworks train, and the sandbox holds."""

import os
import runpy
import shutil
import site
import socket
import subprocess
import venv
from pathlib import Path
from statistics import fmean

import pytest

from tests.episodes.playing import with_tools
from tests.helpers import ROOT, read_jsonl, write_files_of, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

WITH_OPENAI = """
import json
from openai import OpenAI

def solve(base_url, api_key, question, answer):
    client, messages = OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": question}]
    while True:
        tools = [{"type": "function", "function": {"name": "add"}}]
        reply = client.chat.completions.create(model="policy", messages=messages, tools=tools).choices[0].message
        if not reply.tool_calls:
            return float(answer in reply.content)
        messages.append(reply)
        for call in reply.tool_calls:
            result = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
"""


def python_with(*packages):
    """Return a Python that has these packages on top of the project's own, which stay as they are."""
    venv.create("env", with_pip=True, symlinks=True)
    (next(Path("env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        f"{site.getsitepackages()[0]}\n{ROOT / 'src'}"
    )
    subprocess.run(["env/bin/pip", "install", "--quiet", *packages], check=True)
    return "env/bin/python"


def test_agents_on_openais_client_and_on_two_frameworks_learn_to_use_their_tool(command, roomy):
    """SFT leaves the model calling the tool in a third of its episodes, and guessing wrongly in the others."""
    question = {"role": "user", "content": "a"}
    calls = [{"type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}]
    calling = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "5"}]
    chats = [[question, *calling, {"role": "assistant", "content": "is 5"}]]
    chats += [[question, {"role": "assistant", "content": guess}] for guess in ("no", "no")]
    rows = write_jsonl(Path("calls.jsonl"), [{"messages": chat, "tools": [{"name": "add"}]} for chat in chats])
    Path("chat.jinja").write_text(with_tools("<tool_call>{{ c | tojson }}</tool_call>"))
    sft = "stage=sft", f"model.name={roomy}", f"data.train={rows}", "data.chat_template=chat.jinja", "sft.samples=0"
    command("train", *sft, "data.val_size=0", "batch_size=3", "max_steps=300", "optim.lr=1e-2", "output_dir=sft")

    write_files_of("docs/agents.md")
    Path("with_openai.py").write_text(WITH_OPENAI)
    Path("questions.csv").write_text("question,answer\na,5\n")
    python = python_with("openai-agents", "langchain", "langchain-openai")
    job = ["model.name=sft", "data.train=questions.csv", "reward=none", "env=agent", "reward_errors.score=0"]
    job += ["max_steps=12", "ppo.rollout_size=24", "sampling.max_new_tokens=80", "log_samples=null"]
    for name in ("with_openai", "with_agents_sdk", "with_langchain"):
        arguments = ROOT / "train.py", *job, f"env.agent={name}.py:solve", f"output_dir={name}_run"
        done = subprocess.run(
            [python, *arguments], capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        assert done.returncode == 0, done.stderr
        rewards = [line["reward/mean"] for line in read_jsonl(f"{name}_run/metrics.jsonl")]
        print(f"{name}: {rewards[0]:.2f} in the first step, and {fmean(rewards[-3:]):.2f} in the last three")
        assert rewards[0] < 0.6 and fmean(rewards[-3:]) > 0.8
        right = [sample for sample in read_jsonl(f"{name}_run/samples.jsonl") if sample["reward"] == 1]
        assert fmean(len(sample["turns"]) == 2 for sample in right) > 0.9
        assert not any("sequences" in sample for sample in right)


@pytest.mark.skipif(not (shutil.which("bwrap") and Path("/usr/bin/python3").exists()), reason="it needs bubblewrap")
def test_sandbox_runs_code_without_files_variables_or_network_and_within_its_limits(monkeypatch):
    write_files_of("docs/agents.md")
    run_python = runpy.run_path("sandbox.py")["run_python"]
    monkeypatch.setenv("SECRET", "1")
    assert run_python("import os; print(6 * 7, 'SECRET' in os.environ)") == "42 False\n"
    assert "FileNotFoundError" in run_python(f"open({str(Path('sandbox.py').resolve())!r})")
    assert all("Read-only" in run_python(f"open('{path}', 'w')") for path in ("/usr/mine", "/mine"))
    with socket.create_server(("127.0.0.1", 0)) as own:
        assert "ConnectionRefusedError" in run_python(f"import socket; socket.create_connection({own.getsockname()})")
    assert "MemoryError" in run_python("bytearray(2 * 10**9)")
    assert len(run_python("while True: print('x' * 999)")) == 2000
    assert "more than 5 seconds" in run_python("import time; time.sleep(60)")
