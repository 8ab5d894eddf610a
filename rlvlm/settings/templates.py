"""Jinja templates that are filled from a row's columns."""

from functools import cache
from pathlib import Path
from typing import Any, Self

import jinja2
import jinja2.meta
import jinja2.sandbox

from rlvlm.errors import BadRow, UserError

_JINJA = jinja2.sandbox.SandboxedEnvironment(
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: "" if value is None else value,  # A null cell must not print "None".
)
_compile = cache(_JINJA.from_string)  # Not stored on Template, which must be picklable.


def read_text(name: str, key: str, advice: str = "") -> str:
    try:
        return Path(name).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError):
        neither = "which is neither a readable UTF-8 file nor Jinja text"
        raise UserError(f"{key} is {name!r}, {neither}.{advice}") from None


class Template:
    def __init__(self, text: str, key: str) -> None:
        """`key` is the setting that holds the template, for error messages."""
        self.text, self.key = text, key
        try:
            _compile(text)
            self.names = jinja2.meta.find_undeclared_variables(_JINJA.parse(text))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{key} isn't valid Jinja: line {error.lineno}: {error}") from None

    @classmethod
    def for_prompts(cls, text_or_file: str) -> Self:
        key, text = "data.prompt_template", text_or_file
        if "{{" not in text and "{%" not in text:
            text = read_text(text, key, " Write {{ content }} where the row's prompt goes.")
        template = cls(text, key)
        if not template.names:
            raise UserError(f"{key} gives every row the same prompt. Put {{{{ content }}}} in it.")
        return template

    def render(self, values: dict[str, Any]) -> str:
        try:
            return _compile(self.text).render(values)
        except Exception as error:  # The template is user code, so it may raise anything.
            raise BadRow(
                f"{self.key} failed: {error}. It can use {', '.join(map(str, values))}"
            ) from None
