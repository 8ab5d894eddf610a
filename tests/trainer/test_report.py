"""The report of a real run, in headless Chromium."""

import base64
import random
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

import rlvlm
from rlvlm.models.spec import ModelSpec
from rlvlm.trainer.storage.folder import step_file, write_lines
from tests.episodes import call, follow
from tests.rows import image_row, mixed_rows, picture
from tests.runs import command, metrics, rollouts, small_run, text_run

pytestmark = pytest.mark.slow
HOSTILE = '</script><img src=x onerror="document.title=1"><b>bold</b> &amp; <!--'


@contextmanager
def opened(path):
    """Fails on a script error, or on a request for anything but the page."""
    quiet = ["--disable-quic", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page, events = browser.new_page(offline=True), []
        page.on("pageerror", lambda error: events.append(error))
        page.on("request", lambda request: events.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert events == [path.as_uri()]


def test_the_report_shows_curves_media_and_hostile_text_by_step(tiny, tmp_path, local, monkeypatch):
    def length(completions: list[str], **columns):
        return [len(text) for text in completions]

    monkeypatch.setattr(ModelSpec, "decode", lambda spec, ids: f"{ids} {HOSTILE}")
    rows = mixed_rows("image video")[1:]
    rows[0] |= {"prompt": HOSTILE}
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "trainer.steps=5"]
    rewards = [f"{tmp_path}/reward.py:checksum", length]
    folder = rlvlm.train(run, train_data=rows, val_data=rows, rewards=rewards)

    with opened(folder / "report.html") as page:
        drawn = page.locator("[data-metric]").evaluate_all("all => all.map(c => c.dataset.metric)")
        names = "reward/mean reward/length val/reward kl entropy length/mean mismatch/mean_abs"
        assert set(names.split()) <= set(drawn)
        assert "update" in page.inner_text("#phases")
        assert "rollout.max_tokens" in page.inner_text("#warnings")
        for step in (2, 5):
            page.select_option("#groups-step", str(step))
            shown = page.locator("#groups .completion pre").all_inner_texts()
            rewards = {line["completion"]: line["reward"] for line in rollouts(folder, step)}
            assert sorted(shown) == sorted(rewards) and all(HOSTILE in text for text in shown)
            assert rewards[shown[0]] >= rewards[shown[1]] >= rewards[shown[2]]
        page.wait_for_function("() => [...document.images].every(image => image.complete)")
        widths = page.locator("#groups img").evaluate_all("all => all.map(i => i.naturalWidth)")
        assert sorted(widths) == [32] * 6 + [48]  # An image, two images, and four frames.
        for label in ("Before training", "After step 5", "Answer"):
            assert page.locator("#validation h3").filter(has_text=label).count() == 3
        assert HOSTILE in page.inner_text("#validation .prompt")
        assert "[object" not in page.inner_text("body")
        assert page.locator("#groups b").count() == 0 and page.title() == "run · rlvlm"
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    other = shutil.copytree(folder, tmp_path / "other")
    write_lines(
        other / "metrics.jsonl", [line | {"time/teacher": 2} for line in metrics(folder)[:3]]
    )
    assert command("report", folder, other, "-o", tmp_path / "both.html") == 0
    with opened(tmp_path / "both.html") as page:
        curves = page.locator('[data-metric="reward/mean"] polyline')
        assert curves.evaluate_all("all => all.map(line => line.points.length)") == [5, 2]
        phases = page.inner_text("#phases")
        assert phases.count("teacher 2.00") == 1 and not {"step", "validation"} & {*phases.split()}


@pytest.mark.extra
def test_an_episode_shows_as_a_conversation(tiny, tmp_path, local, monkeypatch):
    def browse() -> list:
        """Opens the page."""
        return [HOSTILE, picture(0, (40, 24))]

    follow(monkeypatch, lambda row, sample, turn: "Seen." if turn or sample else call("browse"))
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "trainer.steps=1", "trainer.prompts_per_step=1"]
    run += ["rollout.n=2", "rollout.max_tokens=99", "algorithm.kl_coef=0"]
    rows = [image_row()]
    folder = rlvlm.train(run, train_data=rows, val_data=rows, tools=[browse])

    with opened(folder / "report.html") as page:
        trained = page.locator("#groups .turn.trained > pre").all_inner_texts()
        assert sorted(trained) == [call("browse"), "Seen.", "Seen."]
        result = page.locator("#groups .turn:not(.trained)")
        assert result.inner_text() == f"Tool browse\n{HOSTILE}\nImage 1"
        page.wait_for_function("() => [...document.images].every(image => image.complete)")
        assert result.locator("img").evaluate_all("all => all.map(i => i.naturalWidth)") == [40]
        assert page.locator("#validation .turn img").count() == 2
        assert page.locator("#validation .trained, .turn b").count() == 0
        assert page.locator('[data-metric="env/turns"]').count() and page.title() == "run · rlvlm"


def test_a_long_episode_shows_its_last_screenshots_and_what_each_turn_saw(tiny, tmp_path, local):
    class Long:
        turn = 0

        def reset(self):
            return picture(0)

        def step(self, text):
            self.turn += 1
            return picture(self.turn), self.turn, False

    run = [*small_run(tiny("qwen3_vl"), tmp_path, ""), "trainer.steps=1", "env.max_turns=10"]
    run += ["trainer.prompts_per_step=1", "rollout.n=2", "rollout.max_tokens=2", "algorithm=gigpo"]
    run += ["algorithm.kl_coef=0", "env.keep_images=2", f"env.dropped_image='{HOSTILE[:9]}'"]
    folder = rlvlm.train(run, environment_factory=Long)
    with opened(folder / "report.html") as page:
        episode = page.locator("#groups .completion").first
        assert episode.locator(".media .note").all_inner_texts() == [
            f"Image {number}" for number in (0, 1, 2, 3, 6, 7, 8, 9)
        ]
        last = episode.locator(".turn.trained").last
        assert "with images 8, 9" in last.inner_text() and ", advantage " in last.inner_text()
        assert "reward 3," in episode.locator(".turn.trained").nth(2).inner_text()
        last.locator("summary").click()
        assert last.locator("details pre").inner_text().count(HOSTILE[:9]) == 8


def test_failures_have_a_chart_and_a_cause_and_are_no_reward_part(tiny, tmp_path, local):
    def fragile(completions: list[str]):
        return [float("nan"), 1, 2]

    folder = rlvlm.train([*text_run(tiny, tmp_path), "trainer.steps=1"], rewards=[fragile])
    with opened(folder / "report.html") as page:
        drawn = page.locator("[data-metric]").evaluate_all("all => all.map(c => c.dataset.metric)")
        assert [name for name in drawn if "reward" in name] == ["reward/mean", "reward/failed"]
        assert "Failed episodes" in page.inner_text('[data-metric="reward/failed"]')
        assert page.inner_text("#groups").count("failed in fragile: its score is nan") == 3


def test_a_thousand_steps_of_large_samples_stay_under_20_mb(tmp_path):
    noise = base64.b64encode(random.Random(0).randbytes(20_000)).decode()
    done = {"text": "<é" * 500, "reward": 1, "reward_parts": {}, "advantage": 0, "truncated": False}
    group = {"row": 0, "prompt": "", "answer": "", "media": [[noise]], "completions": [done] * 8}
    lines = [{"step": i} | {f"m{k}": i / 7 for k in range(50)} for i in range(1, 1001)]
    write_lines(tmp_path / "metrics.jsonl", lines)
    for step in range(1, 1001):
        write_lines(step_file(tmp_path, "samples/train", step), [group] * 3)
        if step % 10 == 0:
            write_lines(step_file(tmp_path, "samples/validation", step), [group] * 8)
    assert command("report", tmp_path) == 0
    assert 5e6 < (tmp_path / "report.html").stat().st_size < 20e6


def test_a_long_label_of_an_axis_keeps_its_minus_sign(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1, "loss": -0.00822}, {"step": 2, "loss": 1}])
    assert command("report", tmp_path) == 0
    with opened(tmp_path / "report.html") as page:
        assert page.get_by_text("-0.00822").evaluate("label => label.getBBox().x") >= 0


def test_a_report_replaces_no_other_file(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1}])
    assert command("report", tmp_path, "-o", tmp_path / "metrics.jsonl") == 2
    assert metrics(tmp_path) == [{"step": 1}]


FAULTY = """
def lookup(key: str) -> str:
    '''Looks a key up.

    Args:
        key: Its name.
    '''
    return {}["<b>" + key]

class Leaky:
    def __init__(self, api_key):
        self.key = api_key

    def step(self, text):
        raise RuntimeError("no board") from ValueError(f"{self.key} was refused")

def picky(completions: list[str], prompt, **columns):
    if "1" in prompt[0]:
        raise ValueError("no ones, postgres://me:hunter2hunter2@db")
    return [1] * len(completions)
"""


@pytest.mark.extra
def test_each_kind_of_failure_has_its_count_and_a_traceback_and_runs_are_compared(
    tiny, tmp_path, local, monkeypatch
):
    (tmp_path / "faulty.py").write_text(FAULTY)
    follow(monkeypatch, lambda row, sample, turn: "Done." if turn else call("lookup", key="a"))
    run = [*text_run(tiny, tmp_path), f"env.tools=[{tmp_path}/faulty.py:lookup]", "rollout.n=2"]
    run += [f"reward.functions=[{tmp_path}/faulty.py:picky]", "rollout.max_tokens=90"]
    run += ["trainer.save_every=1", "trainer.prompts_per_step=3", "data.max_prompt_tokens=2000"]
    folder = rlvlm.train(run)
    for name in ("model", "checkpoints/step_000002"):  # So that step 2 is done, and counted, again.
        shutil.rmtree(folder / name)
    other = shutil.copytree(rlvlm.train(run), tmp_path / "other")
    text = (other / "config.yaml").read_text()
    (other / "config.yaml").write_text(text.replace("  lr: 0.001", "  lr: 0.5"))
    assert command("report", folder, other, "--output", tmp_path / "both.html") == 0
    with opened(tmp_path / "both.html") as page:
        tool, reward, *_ = page.locator(".failure").all_inner_texts()
        assert "12 × lookup: KeyError at" in tool and 'return {}["<b>" + key]' in tool
        assert "4 × picky: ValueError at" in reward and "Steps 1 to 2" in reward
        assert "Traceback" in reward and "hunter2" not in page.content()
        assert page.inner_text("#settings").split() == ["run", "other", "actor.lr", "0.001", "0.5"]
        assert "no gradient" in page.inner_text("#warnings")
        page.click("#more summary")
        page.wait_for_selector("[data-metric='length/max']")


def test_a_run_in_which_everything_fails_leaves_its_traceback_and_no_secret(tiny, tmp_path, local):
    (tmp_path / "faulty.py").write_text(FAULTY)
    run = [*text_run(tiny, tmp_path), f"env.factory={tmp_path}/faulty.py:Leaky"]
    assert command("train", *run, "env.kwargs.api_key=Zq81Lm27Xp") == 2
    for name in ("failures.jsonl", "report.html"):
        text = (tmp_path / "run" / name).read_text()
        assert "was refused" in text and "Zq81Lm27Xp" not in text
