import json
from urllib.request import Request, urlopen


def solve(base_url, api_key, prompt):
    def ask(*messages):
        body = json.dumps({"messages": messages}).encode()
        with urlopen(Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})) as answer:
            return json.load(answer)["choices"][0]["message"]

    question = {"role": "user", "content": prompt}
    first = ask(question)
    aside = ask({"role": "user", "content": "no"})
    last = ask(question, first, {"role": "user", "content": "yes"})
    return {"reward": len(last["content"]) / 10, "aside": len(aside["content"])}
