"""Prints docs/settings.md, from the schema's defaults and `#:` comments."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from rlvlm.settings import Settings

HEAD = """\
# Settings

<!-- Made by: .venv/bin/python scripts/settings_page.py > docs/settings.md -->

Give them as `KEY=VALUE`. A recipe or an `algorithm=NAME` changes some of these defaults, and
`rlvlm train --cfg job` prints the result. Batch sizes count prompts.
"""


def entries(group: Any, prefix: str) -> Iterator[tuple[str, Any, str]]:
    """Each key under `group`, with its default and its comment."""
    comments = {}
    for owner in reversed(type(group).__mro__[:-1]):
        for text, name in re.findall(r"((?: {4}#: .*\n)+) {4}(\w+):", inspect.getsource(owner)):
            comments[name] = " ".join(line[7:] for line in text.splitlines())
    for name in (field.name for field in fields(group)):
        if is_dataclass(value := getattr(group, name)):
            yield from entries(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value, comments[name]


def page() -> str:
    lines = [HEAD]
    for name, group in vars(Settings()).items():
        lines += [f"## {name}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, default, comment in entries(group, f"{name}."):
            shown, meaning = json.dumps(default).replace('"', ""), comment.replace("|", "\\|")
            lines.append(f"| `{key}` | `{shown}` | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
