import io

import pytest

from rlvlm.redaction import REDACTED, RedactedStream, redact, redact_observation, redact_settings

PLACES = [
    "postgres://me:{}@db:5432/shop",
    "redis://:{}@cache",
    "'https://me:{}@[::1]/a' is down",
    "Max retries exceeded with url: /v1/search?q=a&key={} (Caused by a timeout)",
    "https://host/a.png?X-Amz-Date=2026&X-Amz-Signature={}&b=1",
    "https://host/v1?access_token={}",
    "Authorization: Bearer {}",
    "{{'Authorization': 'Basic {}'}}",
    '{{"api_key": "{}", "q": 1}}',
    "connect(user='me', password='{}')",
    "host=db password={} dbname=shop",
    "Incorrect API key provided: {}",
    "x-api-key: {}",
    "imaps://ann@example.org:{}@mail.example.org/inbox",
    "Command '['psql', '--password', '{}']' returned non-zero exit status 2.",
    "curl -s -u me:{} https://host",
    "{{'token': '{}', 'q': 1}}",
    "Client(token={})",
]
ORDINARY = [
    "The answer key is B, and max_tokens=1024 with tokenizer=Qwen/Qwen3-8B.",
    "Wrong password: swordfish. The API key: required. A Bearer token is needed.",
    "http://localhost:8000/v1 and http://host:8000/users/me@example.org",
    "https://host/search?q=keys&sort_key=name&page=2 ssh://git@host/repo",
    "hf://datasets/org/name@main abfs://container@account.example",
    "/data/sk-learn-experiments-2024/task-0123456789abcdef0123.jsonl",
    "<|reserved_special_token_0|> login(password=...) key=lambda row: row",
    "git+ssh://git@host:org/repo@v1 ['http://host:port','me@example.org']",
    "--password is required. Unexpected token='identifier', and eos_token=reserved_12.",
]


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_is_known_by_its_place(place):
    redacted = redact(place.format("hunter2x"))
    assert redacted == place.format(REDACTED) == redact(redacted)


@pytest.mark.parametrize("password", ["p@ss/w0rd#1", "a:b", "12345678", "it's"])
def test_a_password_may_hold_punctuation(password):
    assert redact(f"ftp://me:{password}@host/a") == f"ftp://me:{REDACTED}@host/a"


def test_a_short_password_in_a_query_is_one_too():
    assert redact("jdbc:mysql://db?password=a!c&b=1") == f"jdbc:mysql://db?password={REDACTED}&b=1"


@pytest.mark.parametrize("start", ["sk-", "sk-proj-", "sk-ant-api03-", "hf_", "ghp_"])
def test_a_key_is_known_by_its_shape(start):
    assert redact(f"{start}{'aB3' * 12} has expired") == f"{REDACTED} has expired"


def test_a_variables_value_is_known_anywhere_unless_it_is_a_word(monkeypatch):
    monkeypatch.setenv("SEARCH_TOKEN", "0123456789abcdef")
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    RedactedStream(written := io.StringIO()).write("postgres: /0123456789abcdef/")
    assert written.getvalue() == f"postgres: /{REDACTED}/"


@pytest.mark.parametrize(
    "text",
    [
        "Connection refused: postgres://me:S3CRET@db/shop",
        "No route to https://me:S3CRET@api.example/q",
        "401 for https://api.example/q?api_key=AbCd1234S3CRET",
        "HTTPConnectionPool(host='a', port=80): Max retries exceeded with url: /q?api_key=1S3CRET",
        "Error: headers={'Authorization': 'Bearer 1234-S3CRET'}",
    ],
)
def test_an_error_that_a_tool_returns_loses_its_secret(text):
    assert "S3CRET" not in redact_observation(text)


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_kept(text):
    assert redact(text) == text


def test_only_the_settings_that_are_secrets_are_redacted(tmp_path):
    kept = {"max_tokens": 100000, "tokenizer": "org/model-2024", "answer_key": "ABCD1234ABCD1234"}
    kept |= {"eos_token": "<|reserved_token_0|>", "key": "solution", "image_key": "image-0001"}
    kept |= {"secret": "elephant", "api_key_env": "MY_KEY_2", "credentials": str(tmp_path)}
    kept |= {"api_key": "EMPTY", "hf_token": True, "stop_tokens": ["stop-here-0123456789"]}
    secret = {"password": 12345678, "apiKey": "abcdefgh", "token": "t0ps3cret"}
    secret |= {"Authorization": "Bearer x", "search_key": "0123456789abcdef"}
    assert redact_settings({"a": [kept], "b": secret}) == {
        "a": [kept],
        "b": dict.fromkeys(secret, REDACTED),
    }
