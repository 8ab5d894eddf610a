import io
import sys

from rlvlm.console import say


def test_text_stays_text_on_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    say("[bold]café\x1b[2J")
    assert written.getvalue() == b"[bold]caf??[2J\n"
