"""Makes right answers, and wrong ones that differ from them by one small change."""

from random import Random
from typing import NamedTuple

# `~` is a place where a space may stand. Each field changes the answer's meaning when it changes.
FORMULAS = [
    "{s}~{a}",
    "{s}{long}",
    "{s}{a}.{b}",
    "0.000000000000{a}",
    r"{s}~\frac{{{a}}}{{{p}}}",
    "{s}{a}~/~{p}",
    r"{a}\frac{{{d}}}{{{p}}}",
    "{d}~^~{{{s}{a}}}",
    "1~/~{d}^{a}",
    r"{a}~\times~10^{{{s}{b}}}",
    "2^{{1{a}}}~{o}~{d}",
    r"{a}~\sqrt{{{p}}}",
    "{a}~sqrt(~{p}~)",
    r"\sqrt[{d}]{{{p}}}",
    r"{a}~{o}~{d}~\pi",
    "{function}(~{p}~)",
    "{bits}_{d}",
    "{a}{factorial}",
    "{a}x~{o}~{b}y~{relation}~{p}",
    "y~=~{a}x^{d}~{o}~{b}",
    "x~{relation}~{s}{a}",
    "(~x~{o}~{a}~)^{d}",
    "(~{s}{a}~,~{b}~)",
    "(~{a}~,~{s}{b}~,~{d}~)",
    "{left}~{s}{a}~,~{p}~{right}",
    r"\{{~{s}{a}~,~{p}~\}}",
    r"\begin{{pmatrix}}~{a}~&~{s}{b}~\\~{d}~&~1~\end{{pmatrix}}",
    "{a}~{unit}",
    r"{a}~\text{{~{unit}}}",
    "{a}~{chinese}",
    "{d}~:~{a}",
]
PHRASES = [
    "{noun}",
    "{colour} ~{noun}",
    "{count} ~{noun}",
    "{a} ~{colour} ~{noun}",
    "{initial}. ~{species}",
    "No. ~{a}",
    "{verdict} ~{title}",
]
FIELDS = {
    "a": range(11, 100),
    "b": range(11, 100),
    "d": range(2, 10),
    "p": [101, 103, 107, 109, 113],
    "long": range(10**20, 10**20 + 10),
    "bits": [101, 100, 111, 1101],
    "s": ["", "-"],
    "o": "+-",
    "function": ["sqrt", "log", "ln", "sin", "cbrt", ""],
    "factorial": ["", "!", "!!"],
    "relation": ["=", "<", ">", "≤", "≥"],
    "left": "([",
    "right": ")]",
    "unit": ["cm", "mm", "kg", "cm^2", "cm^3", "km/h", "minutes", "hours"],
    "chinese": ["米", "厘米", "千克", "元", "小时"],
    "noun": ["cats", "dogs", "apples", "oranges"],
    "colour": ["red", "blue", "green"],
    "count": ["two", "three", "twelve", "twenty-one"],
    "initial": "ABCES",
    "species": ["coli", "faecalis", "elegans", "difficile"],
    "verdict": ["Yes", "No"],
    "title": ["Minister", "Man", "Country"],
}
SETTINGS = [
    "@",
    r"\boxed{@}",
    r"First I count 17 rows. So we get $\boxed{@}$.",
    "<think>It may be 17.</think><answer>@</answer>",
    "<|begin_of_box|>@<|end_of_box|>",
    "Count the 17 rows.\n#### @",
    "The answer is @.",
    "I looked closely at the picture. The result is @.",
]


class Example(NamedTuple):
    answer: str
    right: str
    wrong: str


def example(random: Random) -> Example:
    """An answer, a completion that only spaces it differently, and one with a field changed."""
    template, setting = random.choice(FORMULAS + PHRASES), random.choice(SETTINGS)
    fields = {name: random.choice(options) for name, options in FIELDS.items()}
    name = random.choice([name for name in FIELDS if f"{{{name}}}" in template])
    other = random.choice([option for option in FIELDS[name] if option != fields[name]])

    def written(values: dict) -> str:
        *pieces, last = template.format(**values).split("~")
        return "".join(piece + " " * random.randrange(3) for piece in pieces) + last

    right, wrong = written(fields), written(fields | {name: other})
    return Example(written(fields), setting.replace("@", right), setting.replace("@", wrong))
