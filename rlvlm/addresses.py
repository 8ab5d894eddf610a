"""Files at an address such as `s3://bucket/key`: pyarrow reads S3 and GCS, and fsspec the rest.

Both clouds' libraries ask a metadata server for credentials if they find none. That happens here
only if the user has asked for it, with that library's own variable.
"""

import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tenacity import (
    Retrying,
    retry_if_exception,
    stop_after_delay,
    stop_when_event_set,
    wait_exponential,
)

from rlvlm.console import warn
from rlvlm.errors import UserError

T = TypeVar("T")

#: How long a read waits for a server that has stopped answering.
PATIENCE_S = 600.0
_NEVER = threading.Event()
_NO_METADATA, _changing_variables = "AWS_EC2_METADATA_DISABLED", threading.Lock()
_ADDRESS = re.compile(r"([a-z][\w+.-]*::)*[a-z][\w+.-]*://", re.IGNORECASE)
_BUCKET = re.compile(r"(?P<scheme>s3a?|gs|gcs)://(?P<path>(?P<bucket>[^/]*).*)", re.IGNORECASE)
_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|status 40[13]"
)
_CREDENTIALS = (
    "S3 takes AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile, or with "
    "AWS_EC2_METADATA_DISABLED=false the machine's role. GCS takes GOOGLE_APPLICATION_CREDENTIALS, "
    "gcloud's login, or with GCE_METADATA_ROOT=metadata.google.internal the machine's account."
)


def is_address(text: object) -> bool:
    return isinstance(text, str) and bool(_ADDRESS.match(text))


def locate(address: str) -> tuple[Any, str]:
    """Its `pyarrow.fs.FileSystem`, and its path there. A local path counts as an address."""
    if found := _BUCKET.fullmatch(address):
        if not re.fullmatch(r"[\w.-]+", found["bucket"]):
            raise UserError(f"it must start with a bucket's name, and hold no key. {_CREDENTIALS}")
        if found["scheme"].lower().startswith("s3"):
            variables = frozenset(pair for pair in os.environ.items() if pair[0].startswith("AWS_"))
            return _s3(found["bucket"], variables), found["path"].rstrip("/")
        return _gcs(), found["path"].rstrip("/")
    if re.search(r"::(s3a?|gs|gcs)://", address, re.IGNORECASE):
        raise UserError("an s3:// or gs:// address can't be part of a chain. Give it by itself.")
    import fsspec
    from pyarrow import fs

    try:
        system, path = fsspec.url_to_fs(address, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UserError(f"fsspec can't open it: {error}") from None
    return fs.PyFileSystem(fs.FSSpecHandler(system)), path


def download(system: Any, path: str, to: Path, cancelled: threading.Event = _NEVER) -> None:
    def once() -> None:
        with system.open_input_stream(path, compression=None) as source, to.open("wb") as file:
            while block := source.read(2**25):
                if cancelled.is_set():
                    raise CancelledError
                file.write(block)

    to.parent.mkdir(parents=True, exist_ok=True)
    patiently(once, cancelled)


def patiently(read: Callable[[], T], cancelled: threading.Event = _NEVER) -> T:
    """After a failure that may pass, it tries again for `PATIENCE_S`."""
    try:
        return read()
    except OSError as error:
        if not may_pass(error):
            raise
        warn(f"A read failed, and is tried again for {PATIENCE_S:g} s: {explained(error)}")
    stop = stop_after_delay(PATIENCE_S) | stop_when_event_set(cancelled)
    retry, wait = retry_if_exception(may_pass), wait_exponential(max=15)
    return Retrying(retry=retry, wait=wait, stop=stop, reraise=True)(read)


def may_pass(error: BaseException) -> bool:
    """Whether it is the network's or the server's. The local disk's errors have a number."""
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    is_final = isinstance(error, FileNotFoundError | PermissionError) or _DENIED.search(str(error))
    return isinstance(error, OSError) and error.errno is None and not is_final


def explained(error: BaseException) -> str:
    text = str(error).rstrip(". ") or type(error).__name__
    return f"{text}. {_CREDENTIALS}" if _DENIED.search(text) else f"{text}."


@cache
def _s3(bucket: str, variables: frozenset[tuple[str, str]]) -> Any:
    from pyarrow import fs

    given = dict(variables)
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL")
    with _metadata_only_if_asked():
        region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION")
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            region=region if endpoint else fs.resolve_s3_region(bucket),
            connect_timeout=10,
            request_timeout=30,  # The default, 3 s, is too short for a busy server.
            allow_delayed_open=True,  # A small file is then one request, and not three.
        )


@contextmanager
def _metadata_only_if_asked() -> Iterator[None]:
    """The variable is put back, since the user's own code may count on the default."""
    with _changing_variables:
        before = os.environ.get(_NO_METADATA)
        os.environ[_NO_METADATA] = "false" if str(before).lower() == "false" else "true"
        try:
            yield
        finally:
            del os.environ[_NO_METADATA]
            if before is not None:
                os.environ[_NO_METADATA] = before


@cache
def _gcs() -> Any:
    from pyarrow import fs

    login = Path("~/.config/gcloud/application_default_credentials.json").expanduser()
    is_stated = any(map(os.environ.get, ("GOOGLE_APPLICATION_CREDENTIALS", "GCE_METADATA_ROOT")))
    limit = timedelta(seconds=30)
    return fs.GcsFileSystem(anonymous=not (is_stated or login.exists()), retry_time_limit=limit)
