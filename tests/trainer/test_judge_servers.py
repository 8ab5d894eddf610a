"""The judge against stand-ins for the servers that people use, through the public commands."""

import asyncio
import json
import re
from collections import Counter

import pytest
from aiohttp import web

import rlvlm
from tests.conftest import extra
from tests.judges import RateLimit, StubJudge, asking, error
from tests.rows import read_jsonl, text_row
from tests.runs import rollouts, text_run

pytestmark = pytest.mark.usefixtures("local")
KEY = "sk-only-for-this-test"


def rows(count):
    return [text_row() | {"prompt": f"Case {number}."} for number in range(count)]


def case(text):
    return int(re.search(r"Case (\d+)", text)[1])


async def half(text):
    return "Score: 0.5"


def checked(tiny, tmp_path, *overrides, count=1):
    """The rewards of `rlvlm check`, which asks twice about each row in each of a few layouts."""
    run = [*text_run(tiny, tmp_path), "check.engines=false", *overrides]
    return rlvlm.check(run, train_data=rows(count))["rewards"]["answer"]


def evaluated(tiny, tmp_path, count, *overrides):
    run = [*text_run(tiny, tmp_path), "rollout.max_tokens=1", f"trainer.prompts_per_step={count}"]
    rlvlm.evaluate([*run, *overrides], val_data=rows(count))
    return read_jsonl(tmp_path / "run/eval/completions.jsonl")


def test_each_reply_is_read_plainly_and_kept(tiny, tmp_path):
    expected = {
        '{"score": 0, "confidence": 0.95}': 0,
        "Score: 0\nthe correct answer is 1.": 0,
        "Score: 1.0 (0 errors found)": 1,
        "Rating: [[1]]": None,
        '{"reasoning": "1 step of 4 is right", "score": 0.25}': 0.25,
    }

    async def answer(text):
        return [*expected][case(text)]

    with StubJudge(answer) as stub:
        run = [*text_run(tiny, tmp_path), *asking(stub), "trainer.prompts_per_step=5"]
        lines = rollouts(rlvlm.train([*run, "trainer.steps=1"], train_data=rows(5)), 1)
    assert {[*expected][line["row"]]: line["reward"] for line in lines} == expected
    assert all(line["extra"] == {"judge_reply": [*expected][line["row"]]} for line in lines)
    schema = stub.requests[0]["response_format"]["json_schema"]["schema"]
    assert [*schema["properties"]] == ["reasoning", "score"]


def as_openai_for_a_reasoning_model(body):
    if "max_tokens" in body:
        text = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        return error(400, text, param="max_tokens", code="unsupported_parameter")
    if body.get("temperature", 1) != 1:
        text = "Unsupported value: 'temperature' does not support 0 with this model."
        return error(400, text, param="temperature", code="unsupported_value")
    if body["max_completion_tokens"] < 2000:  # Its hidden reasoning has used them all.
        choice = {"message": {"role": "assistant", "content": ""}, "finish_reason": "length"}
        return web.json_response({"choices": [choice]})
    return None


def as_a_server_with_few_fields(body):
    if body.keys() - {"model", "messages", "max_tokens", "temperature"}:
        return web.json_response({"detail": "Invalid request."}, status=422)
    return None


def as_a_model_that_never_closes_its_json(body):
    if "response_format" in body:
        choice = {"message": {"content": '{"reasoning": "So so so'}, "finish_reason": "length"}
        return web.json_response({"choices": [choice]})
    return None


@pytest.mark.parametrize(
    ("server", "fields"),
    [
        (as_openai_for_a_reasoning_model, {"max_completion_tokens", "response_format"}),
        extra(as_a_server_with_few_fields, {"max_tokens", "temperature"}),
        extra(as_a_model_that_never_closes_its_json, {"max_tokens", "temperature"}),
    ],
)
def test_the_default_request_suits_each_server(tiny, tmp_path, server, fields):
    with StubJudge(half, server) as stub:
        assert checked(tiny, tmp_path, *asking(stub)) == [0.5]
    assert stub.requests[-1].keys() == {"model", "messages", *fields}
    if server is not as_a_model_that_never_closes_its_json:  # Its refusals are remembered.
        assert all(body.keys() == stub.requests[-1].keys() for body in stub.requests[-4:])


def test_a_refusal_that_comes_after_anothers_answer_is_asked_again(tiny, tmp_path):
    has_answered = asyncio.Event()

    async def answer(text):
        refusal = as_a_server_with_few_fields(stub.requests[-1])
        if refusal is None:
            asyncio.get_running_loop().call_later(0.5, has_answered.set)
            return await half(text)
        if len(stub.requests) == 1:
            await has_answered.wait()
        return refusal

    with StubJudge(answer) as stub:
        lines = evaluated(tiny, tmp_path, 2, *asking(stub))
    assert [(line["reward"], line["failed"]) for line in lines] == [(0.5, None)] * 2


@pytest.mark.parametrize(
    ("count", "limit", "overrides"),
    [
        (64, (4, 0.125), ["reward.timeout_s=2"]),
        extra(256, (4, 1), []),
        extra(256, (4, 1, False), ["reward.processes=8"]),
    ],
)
def test_a_judge_that_limits_its_rate_scores_everything(tiny, tmp_path, count, limit, overrides):
    with StubJudge(half, RateLimit(*limit)) as stub:
        lines = evaluated(tiny, tmp_path, count, *asking(stub), *overrides)
    assert Counter(line["reward"] for line in lines) == {0.5: count}
    print(f"{len(stub.requests)} requests for {count} completions")
    assert len(stub.requests) < 3 * count


@pytest.mark.extra
def test_time_in_the_servers_own_queue_is_not_the_requests(tiny, tmp_path):
    one_at_a_time = asyncio.Lock()

    async def answer(text):
        async with one_at_a_time:
            await asyncio.sleep(0.1)
        return "Score: 0.5"

    with StubJudge(answer) as stub:
        lines = evaluated(tiny, tmp_path, 24, *asking(stub), "reward.timeout_s=1.5")
    assert [line["reward"] for line in lines] == [0.5] * 24


@pytest.mark.parametrize(
    ("headers", "fields", "tries"),
    [
        ({"Retry-After": "0.01"}, {}, 7),
        extra({"Retry-After": "86400"}, {}, 1),
        extra({}, {"code": "insufficient_quota"}, 1),
    ],
)
def test_a_limit_that_never_clears_ends_the_run(tiny, tmp_path, headers, fields, tries):
    with (
        StubJudge(half, lambda body: error(429, "No more today.", headers, **fields)) as stub,
        pytest.raises(rlvlm.UserError, match="failed on all 16 completions.*No more today"),
    ):
        checked(tiny, tmp_path, *asking(stub), count=8)
    assert len(stub.requests) <= 2 * 16 + tries


@pytest.mark.parametrize("meant", ["no", extra("base URL"), extra("stated")])
def test_openais_variables_go_only_where_they_are_meant_to(tiny, tmp_path, monkeypatch, meant):
    """The judge also redirects each request to another server, which gets none of them."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-mine")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-mine")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: gate-mine")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)

    def redirect(body):
        return web.Response(status=307, headers={"Location": f"{other.url}/chat/completions"})

    with StubJudge(half) as other, StubJudge(half, redirect) as stub:
        if meant == "base URL":
            monkeypatch.setenv("OPENAI_BASE_URL", stub.url)
        stated = {"api_key_env": "OPENAI_API_KEY"} if meant == "stated" else {}
        assert checked(tiny, tmp_path, *asking(stub, **stated)) == [0.5]
    secrets = [KEY, "org-mine", "proj-mine", "gate-mine"]
    expected = {"no": [], "base URL": secrets, "stated": [KEY]}[meant]
    assert [secret for secret in secrets if secret in json.dumps(stub.headers)] == expected
    assert [secret for secret in secrets if secret in json.dumps(other.headers)] == []
