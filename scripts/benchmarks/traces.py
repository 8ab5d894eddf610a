"""Where a traced step's time goes, from the files of `trainer.profile_step`."""

import gzip
import json
from collections import Counter, defaultdict
from pathlib import Path

#: Each kind of work, by parts of its operators' names. The first that fits decides.
KINDS = {
    "repacking": ("create_onednn",),
    "attention": ("attention", "softmax"),
    "products": ("mm", "matmul", "linear", "conv"),
    "copies": ("copy", "aten::cat", "clone"),
}


def own_seconds(trace: Path) -> Counter[str]:
    """By operator, without the time of the operators that it calls."""
    threads, seconds = defaultdict(list), Counter[str]()
    for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]:
        if event.get("cat") == "cpu_op":
            threads[event["tid"]].append((event["ts"], -event["dur"], event["name"]))
    for events in threads.values():
        callers: list[tuple[float, str]] = []
        for start, negative, name in sorted(events):
            while callers and callers[-1][0] <= start:
                callers.pop()
            seconds[name] -= negative / 1e6
            if callers:
                seconds[callers[-1][1]] += negative / 1e6
            callers.append((start - negative, name))
    return seconds


def kind_of(operator: str) -> str:
    return next(
        (kind for kind, parts in KINDS.items() if any(p in operator for p in parts)), "others"
    )


def by_role(folder: Path) -> dict[str, Counter[str]]:
    """Each role's seconds, by operator."""
    traces = sorted(folder.glob("profile/*.json.gz"))
    return {trace.name.split("_")[2].partition(".")[0]: own_seconds(trace) for trace in traces}


def show_trace(roles: dict[str, Counter[str]], step_s: float) -> None:
    kinds = [*KINDS, "others"]
    print(f"{'traced, s':<22}{''.join(f'{kind:>13}' for kind in kinds)}   the largest others")
    copies = 0.0
    for role, operators in roles.items():
        sums = Counter[str]()
        for name, seconds in operators.items():
            sums[kind_of(name)] += seconds  # type: ignore[assignment]
        others = [(n, s) for n, s in operators.most_common() if kind_of(n) == "others"][:6]
        listed = ", ".join(
            f"{name.removeprefix('aten::')} {seconds:.2f}" for name, seconds in others
        )
        print(f"{role:<22}{''.join(f'{sums[kind]:>13.2f}' for kind in kinds)}   {listed}")
        copies += sums["copies"]
    print(f"Copies take {copies / step_s:.1%} of the traced step's {step_s:.2f} s")
