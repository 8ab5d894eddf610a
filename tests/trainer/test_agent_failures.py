"""Agents that crash, hang, pass a limit or send nonsense, and programs in other languages."""

import asyncio
import gc
import json
import os
import sys
import time
import weakref

import psutil
import pytest

import rlvlm
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.workers.rollout.client import RolloutClient
from tests.agents import agent_session
from tests.conftest import extra
from tests.rows import image_row, picture, text_row, video_row, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]

# Its client is made at import, as many are.
AGENT = """
import asyncio, base64, ctypes, io, os, pathlib, random, sys, time
import httpx2, openai
from PIL import Image

client = openai.OpenAI(max_retries=0)
random.seed(0)
RNG = random.Random(0)
MODEL = client.models.list().data[0].id

def ask(content="Hello.", client=client, **more):
    messages = [{"role": "user", "content": content}]
    return client.chat.completions.create(model=MODEL, messages=messages, **more)

def status_of(call):
    try:
        call()
    except openai.APIStatusError as error:
        return error.status_code

def png(width, height, damaged=False):
    Image.new("1", (width, height)).save(file := io.BytesIO(), "PNG")
    if damaged:  # In the middle, where only decoding shows it.
        file.seek(42)
        file.write(b"oops")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return [{"type": "image_url", "image_url": {"url": url}}]

def deep_in_a_helper():
    time.sleep(600)

async def waiting_for_ever():
    await asyncio.Event().wait()

def agent(fate, folder):
    if fate == "silent":
        return 1
    ask()
    exec(fate.replace("RETURN", "result ="), found := globals() | locals())
    return found.get("result", 0.5)
"""


def session_for(tiny, folder, *overrides):
    (folder / "mine.py").write_text(AGENT)
    agent = [f"env.agent={folder}/mine.py:agent", f"env.kwargs.folder={folder}"]
    return rlvlm.Session(agent_session(tiny("qwen3_vl"), folder, *agent, *overrides))


def meet(session, *fates):
    groups = session.sample([text_row() | {"fate": fate} for fate in ("pass", *fates)], n=1)
    healthy, *episodes = (group.episodes[0] for group in groups)
    assert (healthy.reward, healthy.env_failure) == (0.5, None)
    return episodes


def test_an_agent_that_crashes_hangs_or_never_calls(tiny, tmp_path):
    fates = {
        "1 / 0": "ZeroDivisionError at ",
        "os._exit(3)": "its process died with exit code 3",
        "ctypes.string_at(0)": "its process died",
        "sys.exit(2)": "SystemExit",
        "deep_in_a_helper()": "neither called the model nor ended in 2 s (env.timeout_s)",
        "RETURN waiting_for_ever()": "neither called the model nor ended",
        "RETURN float('nan')": "its reward is nan",
        "while True: status_of(lambda: ask(n=2))": "refused again and again: n can only be 1",
    }
    with session_for(tiny, tmp_path, "env.timeout_s=2") as session:
        *failed, silent, exited = meet(session, *fates, "silent", "sys.exit(0)")
    for episode, cause in zip(failed, fates.values(), strict=True):
        assert cause in episode.penalty_cause and (episode.turns, episode.reward) == (1, 0)
    assert [episode.record.timeouts for episode in failed] == [0, 0, 0, 0, 1, 1, 0, 0]
    assert silent.reward is None and "without a reply from the model" in silent.env_failure
    assert exited.env_failure is None
    log = (tmp_path / "run/logs/agent.log").read_text()
    assert log.count("=== ") == len(fates) + 1 and "division by zero" in log
    assert all(
        f"in {name}" in log for name in ("deep_in_a_helper", "waiting_for_ever", "string_at")
    )


def test_a_row_is_never_recorded_or_scored_as_an_agents_prompt(tiny, tmp_path):
    with session_for(tiny, tmp_path) as session:
        groups = session.sample([text_row() | {"fate": fate} for fate in ("pass", "silent")], n=2)
        assert session.update(groups)["length/prompt_mean"] == len(groups[0].prompt.ids)
        with pytest.raises(UserError, match="an agent wrote the prompts"):
            session.log_probs(session.demonstrate([text_row()]), rows=[text_row()])
    lines = (tmp_path / "run/rollouts/step_000001.jsonl").read_text().splitlines()
    prompts = [json.loads(line)["prompt"] for line in lines]
    assert "Hello." in prompts[0] and prompts[2:] == ["", ""]


def test_bad_calls_get_their_status_and_the_episodes_go_on(tiny, tmp_path, capsys):
    post = "httpx2.post(f'{client.base_url}chat/completions', headers=client.auth_headers, json=1)"
    fates = {
        "ask(client=client.with_options(api_key='wrong'))": 401,
        "ask(client=client.with_options(api_key=pathlib.Path(folder, 'key').read_text()))": 401,
        "ask([{'type': 'text'}])": 400,
        "ask(png(9000, 9000))": 400,
        "ask(png(32, 32) * 7)": 400,
        "ask(png(32, 32, damaged=True))": 400,
        "ask('a' * 2_000_000)": 413,
        "ask('a' * 2000)": 400,
        "ask(response_format={'type': 'json_object'})": 400,
    }
    checks = [f"status = status_of(lambda: {fate}); ask(); RETURN status" for fate in fates]
    checks.append(f"RETURN {post}.status_code")
    with session_for(tiny, tmp_path, "env.max_request_mb=1") as session:
        meet(session, "pathlib.Path(folder, 'key').write_text(client.api_key)")
        episodes = meet(session, *checks)
    assert [episode.reward for episode in episodes] == [*fates.values(), 400]
    assert [episode.turns for episode in episodes] == [2] * len(fates) + [1]
    assert [episode.record.errors for episode in episodes] == [0, 0] + [1] * (len(fates) - 1)
    said = capsys.readouterr().out
    assert "data.limits.pixels" in said and "env.max_request_mb" in said


def test_no_group_waits_for_the_garbage_collector(tiny, tmp_path):
    """Its segments hold the references that keep their media in Ray's object store."""
    fate = "ask(png(32, 32)); status_of(lambda: ask('a' * 2000)); ask(); RETURN status_of(ask)"
    with session_for(tiny, tmp_path, "env.max_turns=3") as session:
        gc.disable()
        try:
            (group,) = session.sample([image_row() | {"fate": fate}], n=2)
            assert [(e.reward, e.record.errors) for e in group.episodes] == [(400, 2)] * 2
            segments = [*map(weakref.ref, group.all_segments())]
            del group
            meet(session)
            assert not any(segment() for segment in segments)
        finally:
            gc.enable()


@pytest.mark.parametrize("family", ["qwen3_vl", extra("llama")])
def test_a_row_need_not_do_as_a_prompt(tiny, tmp_path, family):
    def agent(images):
        import openai

        openai.OpenAI().chat.completions.create(
            model="", messages=[{"role": "user", "content": "Hi"}]
        )
        return len(images)

    def widths(completions, image_sizes):
        return [sum(width for width, _ in sizes) for sizes in image_sizes]

    def seen(completions, model_image_sizes):
        return [sizes and sizes[-1][0] for sizes in model_image_sizes]

    pages = {"prompt": "Which page?", "images": [picture(n, (64, 64)) for n in range(30)]}
    tool = {"name": "read", "description": "Reads. " * 5000, "parameters": {}}
    rows = [
        pages,
        image_row(size=(53, 35)) | {"prompt": "Read this. " * 5000, "tools": json.dumps([tool])},
    ]
    data = f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}"
    run = agent_session(tiny(family), tmp_path, data, "data.max_prompt_tokens=100")
    with rlvlm.Session(run, agent=agent, rewards=[widths, seen]) as session:
        groups = session.sample(rows, n=2)
        assert session.update(groups)["mismatch/mean_abs"] < 1e-4
        (tmp_path / "broken.png").write_text("no image")
        with pytest.raises(UserError, match="image 31"):
            session.sample([pages | {"images": [*pages["images"], str(tmp_path / "broken.png")]}])
    parts = [group.episodes[0].reward_parts for group in groups]
    assert [(part["env"], part["widths"]) for part in parts] == [(30, 30 * 64), (1, 53)]
    if family == "qwen3_vl":
        encoder = PromptEncoder(ModelSpec(session.settings.model), session.settings.data)
        alone = open_rows(
            [image_row(size=size) for size in ((64, 64), (53, 35))], session.settings.data, "rows"
        )
        expected = [encoder.encode(alone[n]).columns["model_image_sizes"][0][0] for n in (0, 1)]
        assert [part["seen"] for part in parts] == expected != [64, 53]


@pytest.mark.extra
def test_an_agent_that_forgets_its_reward_is_told(tiny, tmp_path, capsys):
    with session_for(tiny, tmp_path) as session:
        meet(session, "1 / 0")
        assert "gave no reward" not in capsys.readouterr().out
        assert meet(session, "RETURN None")[0].reward is None
    assert "the agent gave no reward" in capsys.readouterr().out


@pytest.mark.parametrize("rewards", ["[]", extra("[format]")])
def test_running_into_a_limit_never_pays(tiny, tmp_path, rewards):
    greedy = "while True: ask()"
    history = "[{'role': r, 'content': 'a' * 400} for r in ('user', 'assistant') * 4]"
    wordy = f"client.chat.completions.create(model='', messages={history})"
    either = f"exec({greedy!r}) if random.random() < 0.5 else None; RETURN -2"
    run = ["env.max_turns=3", f"reward.functions={rewards}", "rollout.max_tokens=300"]
    with session_for(tiny, tmp_path, *run, "rollout.stop=[a,b,c,d,e,f,g,h,i,j,k,l]") as session:
        catching = "RETURN [status_of(ask) for _ in range(3)][-1]"
        fates = (
            greedy,
            wordy,
            either,
            catching,
            f"{catching}; RETURN None",
            "try:\n while True: ask()\nexcept Exception: 1 / 0",
        )
        groups = session.sample([text_row() | {"fate": fate} for fate in fates], n=6)
        wrappers = ("RuntimeError() from error", "ExceptionGroup('Subagents', [error])")
        wrapping = "try:\n while True: ask()\nexcept Exception as error: raise "
        wrapped = meet(session, *(wrapping + wrapper for wrapper in wrappers))
    stopped, cut, _, graceful, giving_up, buggy = (group.episodes[0] for group in groups)
    assert (stopped.turns, stopped.truncated, stopped.env_failure) == (3, False, None)
    assert (cut.turns, cut.truncated, cut.env_failure) == (1, True, None)
    # It is a failure only if nothing else can score it.
    for episode in (stopped, giving_up, *wrapped):
        assert episode.env_failure is None
        assert ("env.max_turns" in (episode.penalty_cause or "")) == (rewards == "[]")
    assert "ZeroDivisionError" in buggy.env_failure
    assert {episode.turns for episode in groups[2].episodes} == {1, 3}
    assert {episode.reward for episode in groups[2].episodes} == {-2}
    assert (graceful.turns, graceful.reward, graceful.penalty_cause) == (3, 400, None)


@pytest.mark.extra
def test_a_slow_reply_is_waited_for_and_one_that_is_abandoned_is_not_trained(
    tiny, tmp_path, monkeypatch, capsys
):
    sample = RolloutClient.sample

    async def slowly(rollout, request):
        await asyncio.sleep(4 if "Slow" in request.prompt.text else 0)
        return await sample(rollout, request)

    monkeypatch.setattr(RolloutClient, "sample", slowly)
    slow = "ask('Slow', client.with_options(timeout=%s, max_retries=%d)%s)"
    gives_up = f"try: {slow % (0.3, 0, '')}\nexcept openai.APITimeoutError: ask('Slow, though')"
    fates = slow % (2.5, 0, ""), f"list({slow % (2.5, 0, ', stream=True')})", slow % (0.3, 20, "")
    with session_for(tiny, tmp_path, "env.timeout_s=3") as session:
        *waited, abandoning = meet(session, *fates, gives_up)
    for episode in (*waited, abandoning):
        assert (episode.turns, episode.env_failure) == (2, None)
        assert episode.record.agent.abandoned == (episode is abandoning)
    assert "env/abandoned" in capsys.readouterr().out


@pytest.mark.extra
def test_each_episode_draws_its_own_numbers_whatever_the_import_seeds(tiny, tmp_path):
    rows = [text_row() | {"fate": f"RETURN {name}.random()"} for name in ("random", "RNG")]
    with session_for(tiny, tmp_path) as session:
        groups = session.sample(rows)
    assert len({episode.reward for group in groups for episode in group.episodes}) == 6


@pytest.mark.extra
def test_an_installed_agents_client_has_its_episodes_key(tiny, tmp_path, monkeypatch):
    (package := tmp_path / "site-packages/installed").mkdir(parents=True)
    (package / "parts").mkdir()
    (package / "parts/more.py").touch()
    start = "import installed.parts.more; installed.parts; from installed.loop import agent"
    (package / "__init__.py").write_text(start)
    (package / "loop.py").write_text(AGENT)
    monkeypatch.syspath_prepend(package.parent)
    run = ["env.agent=installed:agent", "env.kwargs.folder=none"]
    with rlvlm.Session(agent_session(tiny("llama"), tmp_path, *run)) as session:
        assert meet(session, "ask()")[0].turns == 2


@pytest.mark.extra
def test_episodes_start_again_when_the_endpoint_dies(tiny, tmp_path):
    fate = "if not (done := pathlib.Path(folder, 'killed')).exists():\n done.touch()\n"
    fate += " import psutil\n port = client.base_url.port\n"
    fate += " found = psutil.net_connections()\n"
    fate += " pid = next(c.pid for c in found if c.status == 'LISTEN' and c.laddr.port == port)\n"
    fate += " os.kill(pid, 9)\nask()"
    with session_for(tiny, tmp_path) as session:
        (episode,) = meet(session, fate)
    assert (episode.turns, episode.reward) == (2, 0.5) and (tmp_path / "killed").exists()


@pytest.mark.extra
def test_nothing_of_an_episode_is_left(tiny, tmp_path, monkeypatch, capsys):
    for name in ("OPENAI_API_KEY", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, "the user's own")
    fate = "import subprocess; ask(png(32, 32)); assert 'own' not in str(os.environ)\n"
    fate += "RETURN subprocess.Popen(['sleep', '600'], start_new_session=True).pid"
    with session_for(tiny, tmp_path) as session:
        (episode,) = meet(session, fate)
        (group,) = session.sample([image_row() | {"fate": "RETURN {'reward': 1}"}], n=1)
        folder = session._run.inputs.env.local_host.pool.folder
        for _ in range(100):
            left = [path for path in folder.iterdir() if path.suffix in (".rgb", ".sent", ".trace")]
            if not (left or psutil.pid_exists(int(episode.reward))):
                break
            time.sleep(0.1)
        assert not left and not psutil.pid_exists(int(episode.reward))
        with pytest.raises(UserError, match="an agent can be given only images"):
            session.sample([video_row()])
    said = capsys.readouterr().out
    assert "the agent sent none to the model" in said and "The agent gave a dict" in said
    assert group.episodes[0].reward is None and os.environ["OPENAI_API_KEY"] == "the user's own"


PROGRAM = """
import json, os, signal, sys, urllib.request

row = json.load(sys.stdin)
parts = [{"type": "image_url", "image_url": {"url": url}} for url in row["images"]]
parts.append({"type": "text", "text": row["prompt"]})
body = {"messages": [{"role": "user", "content": parts}]}
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).read()
exec(row["ending"])
"""


def test_a_command_gets_its_row_and_prints_its_reward(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    (tmp_path / "my agent.py").write_text(PROGRAM)
    endings = {
        "print('Thinking 3'); print(' -1.5e1 \\r\\n')": -15,
        "print(row['answer'])": 7,
        "print(1); print('The answer is 42')": None,
        "print(1); raise KeyError('oops')": 0,
        "print('NaN')": 0,
        f"signal.signal(15, lambda *_: open({str(tmp_path / 'closed')!r}, 'w')); "
        "print('Stuck here', flush=True); signal.pause()": 0,
    }
    program = f"env.command=[{sys.executable},'{tmp_path}/my agent.py']"
    with rlvlm.Session(
        agent_session(tiny("qwen3_vl"), tmp_path, program, "env.timeout_s=3")
    ) as session:
        groups = session.sample([image_row() | {"ending": ending} for ending in endings], n=1)
    assert [group.episodes[0].reward for group in groups] == [*endings.values()]
    assert all(len(group.prompt.pictures) == 1 for group in groups)
    assert "exited with code 1: KeyError: 'oops'" in groups[3].episodes[0].env_failure
    log = (tmp_path / "run/logs/agent.log").read_text()
    assert "Traceback" in log and "Stuck here" in log and (tmp_path / "closed").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.agent=a.py:b", "env.tools=[zoom]"], "env.tools=.* since env.agent plays"),
        (["env.agent=a.py:b", "env.command=[node]"], "env.command=.* since env.agent plays"),
        (["env.command=[node]", "env.factory=a.py:B"], "env.factory=.* since env.command plays"),
        (["env.command=[node]", "env.keep_images=2"], "chooses what each of its calls sees"),
        (["env.agent=absent.py:b"], "env.agent: the file absent.py does not exist"),
        (["env.agent=pathlib:Path"], "env.agent must be a function"),
        (["env.command=['node agent.js']"], "there is no program 'node agent.js'"),
    ],
)
def test_a_mistake_is_named_before_the_workers_start(tiny, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        rlvlm.Session(agent_session(tiny("llama"), tmp_path, *overrides))
