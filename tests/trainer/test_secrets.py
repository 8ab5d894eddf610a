"""No secret reaches a run's folder, its terminal, its trackers or the model."""

import pytest
import yaml

import rlvlm
from tests.episodes import call, follow
from tests.judges import StubJudge, asking
from tests.rows import text_row
from tests.runs import command, rollouts, stop_before, text_run

pytestmark = pytest.mark.usefixtures("local")

CODE = '''
import os

def lookup(who: str) -> str:
    """Finds a customer.

    Args:
        who: Whom to find.
    """
    raise ConnectionError("can't reach postgres://me:tool-S3CRET@db/shop")

def status(page: str) -> dict | str:
    """Shows a page.

    Args:
        page: Its name.
    """
    if page == "caught":
        return {"error": "can't reach postgres://me:caught-S3CRET@db/shop"}
    return f"Use /1?signature=example-1 and {os.environ['SHOP_API_KEY']}."

class Shop:
    def get_reward(self):
        return 1

    def close(self):
        if getattr(self, "is_open", False):
            raise OSError("lost https://shop.example/close?token=environment-S3CRET")

    def reset(self):
        self.is_open = True

def graded(completions: list[str], answer, api_key, answer_key, **columns):
    print("Using", api_key)
    if answer[0] == "fails":
        raise PermissionError(f"{api_key} has expired")
    return [float(api_key == "reward-S3CRET")] * len(completions)
'''


def leaks(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [str(path) for path in files if b"S3CRET" in path.read_bytes()]


def test_settings_and_errors_leave_no_secret(tiny, tmp_path, monkeypatch, capsys):
    (code := tmp_path / "shop.py").write_text(CODE)
    monkeypatch.setenv("SHOP_API_KEY", "variable-S3CRET")
    calls = [call("lookup", who="Ann"), call("status", page="caught") + call("status", page="help")]
    follow(monkeypatch, lambda row, sample, turn: "Done." if turn else calls[sample])
    run = [*text_run(tiny, tmp_path), "trainer.steps=1", "rollout.n=2", "rollout.max_tokens=160"]
    run += [f"env.tools=[{code}:lookup,{code}:status]", f"env.factory={code}:Shop"]
    run += ["data.max_prompt_tokens=2000"]
    run += [f"reward.functions=[{code}:graded]", "reward.kwargs.api_key=reward-S3CRET"]
    run += ["reward.kwargs.answer_key=label_2", "reward.kwargs.db='mysql://me:setting-S3CRET@db'"]
    rows = [text_row(), text_row(), text_row() | {"answer": "fails"}]
    folder = rlvlm.train(run, train_data=rows)

    said = capsys.readouterr().out
    assert leaks(folder) == [] and "S3CRET" not in said
    assert all(text in said for text in ("Using", "has expired", "shop.example/close"))
    line = next(line for line in rollouts(folder, 1) if line["row"] == 0)
    assert line["reward_parts"]["graded"] == 1 and "@db/shop" in str(line["messages"])
    assert "/1?signature=example-1" in str(rollouts(folder, 1)[1]["messages"])
    saved = yaml.safe_load((folder / "config.yaml").read_text())
    assert saved["reward"]["kwargs"]["answer_key"] == "label_2"
    assert saved["rollout"]["max_tokens"] == 160

    rlvlm.train([*run, "trainer.steps=2"], train_data=rows)
    assert "reward.kwargs" not in capsys.readouterr().out  # It resumes, and nothing has changed.
    with pytest.raises(rlvlm.UserError, match="secret in reward.kwargs.api_key"):
        rlvlm.evaluate([f"run={folder}"], val_data=rows)


def test_a_new_key_resumes_the_run_in_its_default_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = [text for text in text_run(tiny, tmp_path) if not text.startswith("trainer.output_dir")]
    stop_before(2, [*run, "reward.kwargs.api_key=first-S3CRET"])
    folder = rlvlm.train([*run, "reward.kwargs.api_key=second-S3CRET"])
    assert [path.name for path in (tmp_path / "runs").iterdir()] == [folder.name]


@pytest.mark.extra
def test_a_key_in_extra_body_is_sent_but_not_saved_or_tracked(tiny, tmp_path, monkeypatch):
    import wandb

    async def answer(text):
        return "Score: 1, thanks to body-S3CRET"

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    with StubJudge(answer) as stub:
        run = [*text_run(tiny, tmp_path), *asking(stub, extra_body="{api_key:body-S3CRET}")]
        try:
            assert command("train", *run, "trainer.steps=1", "trainer.trackers=[wandb,mlflow]") == 0
        finally:
            wandb.teardown()
    assert stub.requests[0]["api_key"] == "body-S3CRET"
    assert list((tmp_path / "run").glob("wandb/offline-run-*")) and leaks(tmp_path / "run") == []


@pytest.mark.parametrize("url", ["http://me:url-S3CRET@{}", "http://{}?api-key=url-S3CRET"])
def test_a_key_in_the_judges_address_is_refused(tiny, tmp_path, capsys, url):
    async def answer(text):
        return "1"

    with StubJudge(answer) as stub:
        url = url.format(stub.url.removeprefix("http://"))
        assert command("train", *text_run(tiny, tmp_path), *asking(stub, url=f"'{url}'")) == 2
    assert "judge.url holds a secret" in (said := capsys.readouterr().err) and "S3CRET" not in said
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "override",
    [
        "data.train='file://me:data-S3CRET@127.0.0.1/rows.jsonl'",
        "rollout.engine_kwargs.hf_token=engine-S3CRET,(",
        "env.factory={api_key:env-S3CRET}",
    ],
)
def test_a_refusal_does_not_repeat_a_secret(tiny, tmp_path, capsys, override):
    assert command("check", *text_run(tiny, tmp_path), "check.engines=false", override) == 2
    assert "S3CRET" not in "".join(capsys.readouterr())


def test_a_bad_rows_address_is_named_without_its_signature(tiny, tmp_path, capsys):
    """Nothing is fetched, since data.allow_urls is off."""
    row = text_row() | {"images": ["http://127.0.0.1/a.png?sig=row-S3CRET"]}
    run = [*text_run(tiny, tmp_path), f"model.path={tiny('qwen3_vl')}", "check.engines=false"]
    with pytest.raises(rlvlm.UserError) as raised:
        rlvlm.check(run, train_data=[row])
    said = str(raised.value) + capsys.readouterr().out
    assert "a.png" in said and "S3CRET" not in said and leaks(tmp_path) == []
