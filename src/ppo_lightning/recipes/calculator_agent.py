"""The agent of `experiment=calculator_agent_ppo`: an ordinary loop over the client of the package `openai`."""

import json
from typing import Any

from openai import OpenAI

from ppo_lightning.recipes.calculator import calculator

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOL: Any = {
    "type": "function",
    "function": {"name": "calculator", "description": calculator.__doc__, "parameters": PARAMETERS},
}


def solve(base_url: str, api_key: str, question: str) -> None:
    """Answer a question, with at most one round of calls. The run's reward checks the last reply."""
    messages: list[Any] = [{"role": "user", "content": question}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        reply = client.chat.completions.create(model="policy", messages=messages, tools=[TOOL]).choices[0].message
        if reply.tool_calls:
            messages.append(reply)
            messages += [{"role": "tool", "tool_call_id": call.id, "content": use(call)} for call in reply.tool_calls]
            client.chat.completions.create(model="policy", messages=messages, tools=[TOOL])


def use(call: Any) -> str:
    try:
        if call.function.name != "calculator":
            raise ValueError("the only tool is calculator")
        return calculator(**json.loads(call.function.arguments))
    except (TypeError, ValueError) as error:
        return json.dumps({"error": f"{type(error).__name__}: {error}"})
