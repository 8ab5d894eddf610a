"""`rlvlm report`: writes a run's report again, or overlays several runs."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rlvlm.console import say
from rlvlm.errors import UserError
from rlvlm.trainer.logs.report import MARK, write_report
from rlvlm.trainer.storage.paths import local_path


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("rlvlm report")
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder")
    about = "RUN/report.html, or for several runs ./comparison.html"
    parser.add_argument("-o", "--output", help=about)
    given = parser.parse_args(arguments)
    for run in given.runs:
        if not (run / "metrics.jsonl").is_file():
            raise UserError(f"{run} is not a run's folder: it has no metrics.jsonl.")
    default = given.runs[0] / "report.html" if len(given.runs) == 1 else Path("comparison.html")
    page = local_path(given.output, "--output") if given.output else default
    if page.exists() and (page.is_dir() or MARK.encode() not in page.read_bytes()[:100]):
        raise UserError(f"{page} is not a report, and would be overwritten. Change --output.")
    write_report(given.runs, page)
    say(f"The report is in {page.absolute()}")
