"""The endpoint over real HTTP, with a stand-in for the driver."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from urllib.parse import urlsplit

import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlvlm.agents import endpoint, images
from rlvlm.agents.calls import ChatCall, EndpointSetup, Refusal, Reply
from rlvlm.agents.endpoint import Endpoint
from rlvlm.agents.parameters import read_body, read_call
from rlvlm.agents.replies import read_reply
from rlvlm.agents.responses import Completion, new_head
from rlvlm.env.stored_images import load
from rlvlm.settings.data import DataSettings
from rlvlm.trainer.playing.histories import message_key
from rlvlm.workers.runtime.event_loop import Job, wait
from tests.agent_programs import TOOLS, data_url, screen, user
from tests.episodes import call
from tests.hosts import until

HELLO = [{"role": "user", "content": "Hello."}]
REPLY = Reply("Sure.", "So.", [{"name": "look", "arguments": {"place": 1, "à": None}}], False, 5, 3)


class Served:
    """One episode, whose calls each get REPLY."""

    def __init__(self, folder):
        self.data, self.calls = DataSettings(), []
        self.answer, self.delay_s = REPLY, 0
        self.endpoint = Endpoint(EndpointSetup(1.0, self.data, folder, "import"))
        self.url = wait(self.endpoint.start())
        self.endpoint.open("key", 3)
        self.client = openai.OpenAI(base_url=self.url, api_key="key", max_retries=0)
        self.create = partial(self.client.chat.completions.create, model="any", messages=HELLO)
        self.job = Job(self.drive())
        self.job.start()

    async def drive(self):
        while made := await self.endpoint.next_event("key"):
            self.calls.append(made)
            self.shown = [
                item for message in made.messages for item in load(message["content"], self.data)
            ]
            await asyncio.sleep(self.delay_s)
            self.endpoint.answer("key", made.number, self.answer)

    async def close(self):
        return self.endpoint.close("key")

    def post(self, key="key", path="chat/completions", **body):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx2.post(f"{self.url}/{path}", headers=headers, **body)


@pytest.fixture
def served(tmp_path):
    yield (made := Served(tmp_path))
    made.job.cancel()
    wait(made.endpoint.stop())


def test_a_stream_holds_all_that_a_whole_response_does(served):
    whole = served.create()
    with served.client.chat.completions.stream(
        model="any", messages=HELLO, stream_options={"include_usage": True}
    ) as stream:
        pieced = stream.get_final_completion()
    for found in (whole, pieced):
        message, (made,) = found.choices[0].message, found.choices[0].message.tool_calls
        assert (message.content, message.reasoning_content) == ("Sure.", "So.")
        assert json.loads(made.function.arguments) == {"place": 1, "à": None}
        assert (found.choices[0].finish_reason, found.usage.total_tokens) == ("tool_calls", 8)
        served.create(messages=[*HELLO, message])
        assert served.calls[-1].messages[-1] == REPLY.as_message()


def test_a_retry_gets_the_same_reply_and_a_repeat_another(served):
    first, again = served.create(), served.create()
    retried = served.create(extra_headers={"x-stainless-retry-count": "1"})
    assert first.id != again.id and retried == again and len(served.calls) == 2
    with ThreadPoolExecutor() as threads:
        assert len({*threads.map(lambda _: served.create().id, range(4))}) == 4


def test_a_call_that_is_slow_to_be_accepted_still_gets_its_reply_or_its_error(served, monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_S", 0.05)
    served.delay_s, client = 1.2, served.client.with_options(timeout=1)
    with client.chat.completions.stream(model="any", messages=HELLO) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", "Sure.")
    served.answer = Refusal("Too long.")
    with pytest.raises(openai.APIError, match="Too long"):
        list(client.chat.completions.create(model="any", messages=HELLO, stream=True))
    with pytest.raises(openai.BadRequestError, match="Too long"):
        client.with_options(max_retries=1).chat.completions.create(model="a", messages=HELLO * 2)


def test_a_refusal_is_the_last_until_a_later_call_is_answered(served):
    served.delay_s, traffic = 0.5, served.endpoint._episodes["key"].traffic
    with ThreadPoolExecutor() as threads:
        threads.submit(served.create)
        until(lambda: served.calls)
        served.post(json={"messages": HELLO, "n": 2})
    assert traffic.delivered == {0} and traffic.last_refusal.param == "n"
    served.create()
    assert traffic.last_refusal is None


def test_keys_and_paths(served):
    assert urlsplit(served.url).hostname == "127.0.0.1"
    assert [model.id for model in served.client.models.list()] == ["policy"]
    assert served.client.with_options(api_key="import").models.retrieve("a/b").id == "a/b"
    for key in ("import", "wrong"):
        assert served.post(key, json={"messages": HELLO}).status_code == 401
    assert httpx2.get(f"{served.url}/models").status_code == 401
    with pytest.raises(openai.NotFoundError, match="use Chat Completions"):
        served.client.responses.create(model="any", input="Hello.")
    assert wait(served.close()).refused_calls == 1
    with pytest.raises(openai.AuthenticationError) as raised:
        served.create()
    assert raised.value.code == "invalid_api_key" and not served.calls


def part(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def called(arguments):
    made = {"id": "a", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "tool_calls": [made]}]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"n": 2}, "n"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tool_choice": "required", "tools": TOOLS}, "tool_choice"),
        ({"logprobs": True}, "logprobs"),
        ({"guided_json": {}}, "guided_json"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"stop": [1]}, "stop"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"stream": "yes"}, "stream"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"messages": []}, "messages"),
        ({"messages": "Hello."}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [HELLO[0] | {"images": ["abc"]}]}, "messages[0].images"),
        ({"messages": [HELLO[0] | {"content": [{"type": "file"}]}]}, "messages[0].content[0].type"),
        ({"metadata": json.loads("[" * 99 + "]" * 99)}, None),
        (
            {"messages": called('{"a":' * 99 + "1" + "}" * 99)},
            "messages[1].tool_calls[0].function.arguments",
        ),
        ({"messages": called("{")}, "messages[1].tool_calls[0].function.arguments"),
        ({"messages": [user(screen(0)) | {"role": "assistant"}]}, "messages[0].content"),
        ({"messages": [user(*[screen(0)] * 4)]}, "messages"),
        *(
            ({"messages": part(url)}, "messages[0].content[0]")
            for url in (__file__, f"file://{__file__}", "data:,a", data_url(screen(0))[:-40])
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(served, body, param):
    response = served.post(json={"messages": HELLO} | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert error["type"] == "invalid_request_error" and error["message"] and not served.calls


def test_what_libraries_send_by_default_is_taken(served):
    plain = {"n": 1, "tool_choice": "auto", "response_format": {"type": "text"}, "stop": None}
    plain |= {"logprobs": False, "user": "me", "metadata": {}, "temperature": 0, "top_k": 20}
    tools = [{"type": "function", "function": {"name": "a", "strict": True, "description": None}}]
    body = {"messages": HELLO, "tools": tools, "parallel_tool_calls": False} | plain
    assert served.post(json=body).status_code == 200
    (made,) = served.calls
    assert made.template_options == {"tools": [{"type": "function", "function": {"name": "a"}}]}
    assert (made.sampling, made.most_tool_calls) == ({"temperature": 0, "top_k": 20}, 1)


def test_a_large_body_is_refused_before_it_is_sent(served):
    address = urlsplit(served.url)
    with socket.create_connection((address.hostname, address.port), timeout=10) as connection:
        connection.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer key\r\n"
            b"Content-Length: 10000000000\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert served.post(content=iter([b" " * 10**5] * 11)).status_code == 413  # With no length.
    assert served.post(content=b'{"messages": [').json()["error"]["code"] == "invalid_json"


def test_each_image_is_stored_once_and_its_file_is_deleted(served, tmp_path, monkeypatch):
    stored, store_file = [], images.store_file
    monkeypatch.setattr(images, "store_file", lambda *a: stored.append(1) or store_file(*a))
    for last in range(1, 8):
        served.create(messages=[user(screen(n)) for n in range(max(last - 3, 0), last)])
    assert len(stored) == 7 and [path.suffix for path in tmp_path.iterdir()] == [".sent"] * 3
    assert [i.tobytes() for i in served.shown] == [screen(n).tobytes() for n in (4, 5, 6)]
    wait(served.close())
    wait(asyncio.sleep(0.01))
    assert not [*tmp_path.iterdir()]


def test_a_url_is_fetched_only_if_the_run_allows_it(served, tmp_path):
    (site := tmp_path / "site").mkdir()
    fetched = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            fetched.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        messages = part(f"http://127.0.0.1:{server.server_port}/screen.png")
        with pytest.raises(openai.BadRequestError, match="data.allow_urls"):
            served.create(messages=messages)
        assert not fetched
        served.data.allow_urls = True
        for seed in range(2):  # The same address may show another screen.
            screen(seed).save(site / "screen.png")
            served.create(messages=messages)
            assert served.shown[0].tobytes() == screen(seed).tobytes()
        server.shutdown()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from(["", "a", "text", "tool"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "text", "url", "image_url", "function"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    "key", ["role", "content", "tool_calls", "tool_call_id", "name", "reasoning", "tools", "stop"]
)
@given(value=JSON, role=st.sampled_from(["user", "assistant", "tool"]))
def test_any_json_is_read_or_refused(key, value, role):
    body = {"messages": [*called("{}"), {"role": role, "content": "a", key: value}]}
    try:
        made = read_call(
            read_body(
                json.dumps(body | {key: value} if key in ("tools", "stop") else body).encode()
            )
        )
    except Refusal as refusal:
        assert refusal.status == 400
    else:
        assert len({*map(message_key, made.messages)}) == 3


XML = "<tool_call>\n<function=go>\n<parameter=to>\n%s\n</parameter>\n</function>\n</tool_call>"
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}}
GO = {"properties": {"to": {"$ref": "#/$defs/Point"}}, "$defs": {"Point": POINT}}
LOOK = call("look", place=1)


@pytest.mark.parametrize(
    ("prefix", "text", "most", "expected"),
    [
        ("", " Plain. ", None, (" Plain. ", "", [])),
        ("<think>\n", "So.\n</think>\n\nA", None, ("A", "So.", [])),
        ("<think>\n", f"Perhaps {LOOK}", None, ("", f"Perhaps {LOOK}", [])),
        ("", f"A\n{LOOK}\n{call('unknown')}", None, ("A", "", [{"place": 1}, {}])),
        ("", LOOK * 2, 1, (LOOK, "", [{"place": 1}])),
        ("", LOOK, 0, (LOOK, "", [])),
        ("", "<tool_call>{oops}</tool_call>", None, ("<tool_call>{oops}</tool_call>", "", [])),
        ("", call("look", place="many"), None, ("", "", [{"place": "many"}])),
        ("", call("look", place="\ud800"), None, ("", "", [{"place": "\ud800"}])),
        ("", XML % '{"x": "3"}', None, ("", "", [{"to": {"x": 3}}])),
    ],
)
def test_a_turn_is_cut_into_parts_that_come_back_unchanged(prefix, text, most, expected):
    tools = [*TOOLS, {"function": {"name": "go", "parameters": GO}}]
    made = ChatCall([], {"tools": tools}, most_tool_calls=most)
    reply = read_reply(text, prefix, "", False, made, None)
    assert (reply.content, reply.reasoning, [c["arguments"] for c in reply.tool_calls]) == expected
    sent = json.loads(Completion(reply, new_head("any")).as_json())["choices"][0]["message"]
    (back,) = read_call(read_body(json.dumps({"messages": [sent]}).encode())).messages
    assert message_key(back) == message_key(reply.as_message())


@given(
    keyword=st.sampled_from(
        ["type", "enum", "anyOf", "items", "properties", "$ref", "prefixItems"]
    ),
    value=JSON,
    is_inside=st.booleans(),
    text=st.sampled_from([XML % "1", XML % "[1]", XML % '{"a": 1}', call("go", to=[{"a": "1"}])]),
)
def test_no_schema_keeps_a_call_from_being_read(keyword, value, is_inside, text):
    parameters = {"properties": {"to": {keyword: value}}} if is_inside else {keyword: value}
    made = ChatCall([], {"tools": [{"function": {"name": "go", "parameters": parameters}}]})
    assert [c["name"] for c in read_reply(text, "", "", False, made, None).tool_calls] == ["go"]
