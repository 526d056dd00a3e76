"""The page in a real browser: as a tab of a real TensorBoard, and as a report. It needs Chromium or Chrome on PATH."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from ppo_lightning.files import append_rows
from tests.helpers import read_jsonl, write_jsonl
from tests.viewer.runs import STORED_RUNS, copy_of_a_run

pytestmark = pytest.mark.slow
expect.set_options(timeout=20_000)

HOSTILE = [
    "</script><script>window.top.ran = 1</script><img src=x onerror='window.top.ran = 1'>",
    "# Title\n**bold** [link](http://localhost/) `code`",
    "שלום עולם, مرحبا بالعالم!",
]
REWARD = """
def reward(completion, answer):
    score = sum(map(ord, completion)) % 1000 / 1000
    return {"score": score, "reason": f"It earns {score} against {answer}."}
"""


@pytest.fixture(scope="module")
def browser():
    """Without a browser on PATH, Playwright uses the one from `playwright install chromium`."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """A page that must end without an error of ours, and may ask nothing of any other machine."""
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.route(
        re.compile(r"https?://(?!127\.0\.0\.1)"), lambda route: (errors.append(route.request.url), route.abort())
    )
    yield page
    assert page.evaluate("window.ran") is None and not errors
    page.close()


@pytest.fixture(params=["tab", "report"])
def show(request, page, command):
    """Return a function that opens `runs/NAME`, and gives what holds the page."""
    if request.param == "tab":
        return lambda name: request.getfixturevalue("tab")(name)

    def show_report(name):
        command("report", f"run=runs/{name}", f"output={name}.html")
        page.goto(Path(f"{name}.html").resolve().as_uri())
        return page

    return show_report


@pytest.fixture
def tab(page):
    arguments = ["--logdir", "runs", "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(
        [sys.executable, "-m", "tensorboard.main", *arguments], stderr=subprocess.PIPE, text=True
    ) as board:
        try:
            page.goto(next(found[0] for line in board.stderr if (found := re.search(r"http://127\S+", line))))
            page.get_by_text("Rollouts", exact=True).first.click()
            frame = page.frame_locator("iframe[src*=rollouts]")

            def show_run(name):
                expect(frame.locator(".runs option", has_text=name).first).to_be_attached()
                if frame.locator(".runs").input_value() != name:
                    frame.locator(".runs").select_option(name)
                return frame

            yield show_run
        finally:
            board.terminate()


def choose_step(view, step):
    view.get_by_label("Lowest step").fill(str(step))
    view.get_by_label("Highest step").fill(str(step))


def test_worst_sample_of_a_step_is_found_and_explained_among_its_group(command, model, show):
    Path("mine.py").write_text(REWARD)
    rows = write_jsonl(Path("rows.jsonl"), [{"prompt": "a" * n, "answer": f"key {n}"} for n in range(1, 9)])
    job = [f"model.name={model()}", f"teacher.name={model(seed=1)}", f"data.train={rows}", "data.val_size=3"]
    job += ["reward=function", "reward.function=mine.py:reward", "sampling.max_new_tokens=5", "max_steps=3"]
    command("train", *job, "ppo.rollout_size=8", "ppo.group_size=4", "optim.lr=0.01", "output_dir=runs/mine")
    command("evaluate", "run=runs/mine", "samples=4")
    worst = min((x for x in read_jsonl("runs/mine/samples.jsonl") if x["step"] == 2), key=lambda x: x["reward"])

    view = show("mine")
    choose_step(view, 2)
    expect(view.locator("tbody tr[aria-selected]")).to_have_count(8)
    view.get_by_role("button", name="Reward", exact=True).click()
    detail = view.locator(".detail")
    expect(detail.locator(".reason")).to_have_text(worst["reasons"]["reward"])
    expect(detail).to_contain_text(worst["reference"]["answer"])
    expect(detail.locator(".card")).to_have_count(4)
    for figure in ("Advantage", "Value", "KL", "Teacher"):
        detail.get_by_role("button", name=figure, exact=True).click()
        expect(detail.locator("[aria-pressed=true]")).to_have_text(figure)
        expect(detail.locator(".tokens").first.locator(".token")).to_have_count(worst["length"])

    view.get_by_role("tab", name="Before and after").click()
    expect(view.locator(".pair .side")).to_have_count(6)
    view.get_by_role("tab", name="Curves").click()
    expect(view.locator(".series.best-of circle")).to_have_count(4)
    view.locator(".series.validation circle").first.click(force=True)
    expect(view.locator("tbody tr[aria-selected]", has_text="held out")).to_have_count(3)


def test_markup_and_right_to_left_text_stay_text_in_every_field(show):
    run = copy_of_a_run("runs/odd")
    samples = [
        {"step": 1, "prompt": text, "completion": text, "reward": 0, "reasons": {text: text}, "source": text}
        | {"reference": {text: text}, "tokens": {"text": [*text], "turns": [len(text)], "kl": [0.5] * len(text)}}
        for text in HOSTILE
    ]
    write_jsonl(run / "samples.jsonl", samples)
    view = show("odd")
    completion = view.locator(".detail .policy .text")
    for place, text in enumerate(HOSTILE):
        view.locator("tbody tr[aria-selected]").nth(place).click()
        view.get_by_role("button", name="Text", exact=True).click()
        expect(completion).to_have_js_property("textContent", text)
        expect(completion).to_have_css("direction", "rtl" if place == 2 else "ltr")
        view.locator(".detail").get_by_role("button", name="KL").click()
        expect(completion).to_have_js_property("textContent", text.replace("\n", "↵\n"))
        expect(view.locator("main :is(script, img, a, h1)")).to_have_count(0)


def test_agents_turns_show_their_sequences_and_the_prompt_that_starts_one(command, show, model, prompts):
    agent = "env=agent", "env.agent=tests.agents.test_runs:interleaved", "reward=none", "ppo.rollout_size=2"
    job = f"model.name={model('gpt2', chat=True)}", f"data.train={prompts}", "sampling.stop_at_eos=false"
    command("train", *job, *agent, "max_steps=1", "output_dir=runs/agent")
    view = show("agent")
    expect(view.locator(".detail .policy .speaker")).to_contain_text(["sequence 1", "sequence 2", "sequence 1"])
    hidden = view.locator(".detail .sequence .text")
    expect(hidden).to_be_hidden()
    view.get_by_text("The next turn starts sequence 2").click()
    expect(hidden).to_be_visible()
    expect(hidden).to_have_text("b")


def test_filters_and_a_warnings_link_choose_among_an_agents_episodes(command, show):
    turns = [
        {
            "role": "assistant",
            "content": "<think>Add them.</think>",
            "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}],
        },
        {"role": "tool", "name": "add", "content": "5"},
        {"role": "assistant", "content": "It is 5."},
    ]
    episode = {
        "prompt": [{"role": "user", "content": "Sum?"}],
        "completion": turns,
        "turns": [{}, {}],
        "kl": float("nan"),
    }
    run = copy_of_a_run("runs/agent")
    samples = [
        episode | {"step": 1, "reward": 1, "finish": "eos", "source": "sums", "info": [{}, {"tries": 2}]},
        episode | {"step": 2, "reward": 0, "finish": "length", "source": "sums", "limit": "env.max_turns"},
        episode | {"step": 3, "reward": None, "finish": "eos", "source": "games", "reasons": {"reward": "A Needle"}},
    ]
    write_jsonl(run / "samples.jsonl", samples)
    warning = {"step": 2, "name": "cut", "advice": "Mend it.", "samples": {"from": 1, "to": 3, "ending": "any limit"}}
    write_jsonl(run / "warnings.jsonl", [warning])
    view = show("agent")
    steps = view.locator("tbody tr[aria-selected] td:first-child")
    expect(steps).to_have_text(["3", "2", "1"])
    expect(view.locator(".detail :is(.reasoning .text, .call, .observation .text)")).to_have_text(
        ["Add them.", 'add({"a":2})', "5"]
    )
    for choose, wanted in [
        (lambda: view.get_by_label("Source", exact=True).select_option("sums"), ["2", "1"]),
        (lambda: view.get_by_label("Ended by", exact=True).select_option("env.max_turns"), ["2"]),
        (lambda: view.get_by_label("Search").fill("needle"), ["3"]),
        (lambda: view.get_by_label("Lowest reward").fill("0.5"), ["1"]),
    ]:
        choose()
        expect(steps).to_have_text(wanted)
        view.get_by_role("button", name="Reset").click()
        expect(steps).to_have_count(3)
    view.locator(".list").press("ArrowDown")
    view.locator(".list").press("ArrowDown")
    expect(view.locator(".detail .info")).to_contain_text("tries")
    view.get_by_role("tab", name="Curves").click()
    view.get_by_role("button", name="Show the samples").click()
    expect(steps).to_have_text(["2"])


def test_runs_of_earlier_releases_show_what_they_have(show):
    runs = {"_".join(run.parts[-2:]): run for run in STORED_RUNS}
    for name, run in runs.items():
        copy_of_a_run(f"runs/{name}", run)
    for name, run in runs.items():
        view = show(name)
        samples = [sample for log in run.glob("*samples.jsonl") for sample in read_jsonl(log)]
        expect(view.locator("footer")).to_contain_text(f"{len(samples)} samples")
        expect(view.locator(".detail h2")).to_have_count(min(len(samples), 1))
        for title, content in {
            "Before and after": ".empty, .pair",
            "Curves": ".empty, svg",
            "Samples": ".list",
        }.items():
            view.get_by_role("tab", name=title).click()
            expect(view.locator(content).first).to_be_visible()


def test_tab_follows_a_run_through_new_steps_and_a_resume_and_takes_tensorboards_theme(command, ppo_job, page, request):
    command("train", *ppo_job, "max_steps=1", "output_dir=runs/live")
    view = request.getfixturevalue("tab")("live")
    view.get_by_label("Samples", exact=True).select_option("train")
    steps = view.locator("tbody tr[aria-selected] td:first-child")
    expect(steps).to_have_text(["1"] * 4)
    append_rows(Path("runs/live/samples.jsonl"), [{"step": 7, "prompt": "lost", "completion": "in a kill"}])
    expect(steps).to_have_text(["7", *"1111"])
    command("train", "resume=runs/live", "max_steps=2", "output_dir=runs/live")
    expect(steps).to_have_text([*"22221111"])
    expect(view.locator("html")).to_have_css("color-scheme", "light")
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(view.locator("html")).to_have_css("color-scheme", "dark")
