"""Generated questions whose options look like letters, arithmetic or each other."""

from random import Random

import pytest

from rlvlm.rewards import accuracy
from tests.conftest import extra

LETTERS = "ABCDE"
STEPS = range(1, 9)
FAMILIES = [
    list(LETTERS),
    [f"({letter})" for letter in LETTERS],
    *([f"{noun} {letter}" for letter in LETTERS] for noun in ("sample", "Point", "Vitamin")),
    ["A and B", "B and C", "A or C", "A, B and C", "Both A and C", "Neither A nor B", "Only B"],
    ["A, B, C", "B, A, C", "C, B, A", "A, C", "B > A > C", "A > B > C", "A-B-C", "AB", "BA"],
    ["I", "II", "I and II", "I, II and III", "III only", "None of the above"],
    [f"{n}-{n + 1}" for n in STEPS],
    [f"{n}.5-{n + 1}.5" for n in STEPS],
    [f"{n}0% - {n + 1}0%" for n in STEPS],
    [f"{n} to {n + 2} cm" for n in STEPS],
    [f"${n},000–${n + 1},000" for n in STEPS],
    [f"{n}:{2 * n}" for n in STEPS],
    ["Less than 5", "5 or more", "Between 5 and 10", "At least 10", "Cannot be determined"],
    [f"{n}.5 A" for n in STEPS],
    [f"{n}0 °C" for n in STEPS],
    [f"2.5 {unit}" for unit in ("A", "mA", "C", "V", "N", "J", "K", "m", "m/s", "kg")],
    ["meters", "seconds", "grams", "degrees", "m", "kg", "cm", "percent"],
    ["[Peru, Chile]", "[Chile, Peru]", "[Peru]", "[Peru, Chile, Cuba]", "[Cuba, Chile]"],
    ["['red', 'blue']", "['blue', 'red']", "['red']", "['red', 'green']", "['green']"],
    ["1, 2, 3", "3, 2, 1", "2, 1, 3", "1, 2", "[1, 3]", "(1, 3)"],
    ["E. coli", "C. elegans", "B. subtilis", "A. thaliana", "D. rerio"],
]
BY_LETTER = [
    "{letter}",
    "({letter})",
    "{letter}.",
    "{letter})",
    "**{letter}**",
    "Option {letter}",
    "{letter}. {text}",
    "({letter}) {text}",
    "{letter}) {text}",
    "{letter}: {text}",
    "{letter} ({text})",
    "[{letter}]",
    "{letter} - {text}",
    '{letter}. "{text}"',
]
SETTINGS = [
    "@",
    "The answer is @.",
    "Answer: @",
    "I compared A, B and C.\nThe correct option is @",
    r"\boxed{@}",
    r"Not A, at first sight. So $\boxed{\text{@}}$.",
    "<think>It may be A or B.</think><answer>@</answer>",
    "I choose @.",
]


def completions_for(random, letter, text):
    """An answer by the option's letter, and one by its text unless that reads as a letter."""
    form = random.choice(BY_LETTER).format(letter=letter, text=text)
    setting = random.choice(SETTINGS).replace("@.", "@" if form.endswith(".") else "@.")
    found = [setting.replace("@", form)]
    if text.strip("()") not in LETTERS:
        found.append(random.choice(SETTINGS[:-1]).replace("@", text))
    return found


def grade_rows(count):
    """The right completions and the wrong ones, each with its row and its score."""
    random = Random(0)
    right, wrong = [], []
    for _ in range(count):
        choices = random.sample(random.choice(FAMILIES), random.randint(3, 5))
        answer = random.choice(LETTERS[: len(choices)])
        for letter, text in zip(LETTERS, choices, strict=False):
            for completion in completions_for(random, letter, text):
                (score,) = accuracy([completion], [answer], [choices])
                (right if letter == answer else wrong).append((completion, answer, choices, score))
    return right, wrong


@pytest.mark.parametrize("count", [300, extra(5000)])
def test_no_wrong_option_is_paid_and_nearly_every_right_one_is(count):
    right, wrong = grade_rows(count)
    assert [row for row in wrong if row[-1]] == []
    missed = [row for row in right if not row[-1]]
    assert len(missed) <= len(right) / 100, missed


@pytest.mark.parametrize(
    ("choices", "answer", "right", "wrong"),
    [
        (
            ["B", "A", "C"],
            "A",
            ["The answer is A.", "It is A.", "A. B", "a"],
            ["The answer is B.", "It is B.", "B. A"],
        ),
        (["sample B", "sample A"], "B", ["(B) sample A", "Sample A."], ["(A) sample B"]),
        (["1 A", "2 A", "2.5 A"], "C", ["C. 2.5 A", "2.5 A", "2.5"], ["A", "C. 2 A", "A. 2.5 A"]),
        (["Type A", "Type AB"], "B", ["Type AB (B)", "It is Type AB (option B)."], ["Type A (B)"]),
        (["b", "a", "c"], "A", ["A. b", "Answer: A) b"], ["B. a"]),
        (["A → C → B", "B → A → C"], "B", [r"B \to A \to C"], ["The order is A → C → B."]),
        (
            ["B. subtilis", "E. coli"],
            "B",
            ["It is E. coli."],
            ["It is B. subtilis in a thin film."],
        ),
        (["5 cm", "5 m"], "A", ["5 centimetres"], ["5", "5 metres"]),
        (["1, 2, 3", "3, 2, 1", "1"], "3, 2, 1", ["B", "3,2,1"], ["A", "1, 2, 3", "2, 1, 3"]),
        (["50", "50%", "0.5"], "B", ["50%"], ["50", "0.5"]),
        (["cat", "dog", "cat"], "A", ["cat", "A"], ["C", "dog"]),
        (
            ["30", "40", "80"],
            "B",
            [
                "B is correct.",
                "It is B, because A is too small.",
                "B. The arc is half of the whole, so it is 40.",
                "40 (B)",
                "B (40)",
                "It is not A, so B.",
            ],
            [
                "Is it B?",
                "Maybe B.",
                "It is not B.",
                "B is wrong.",
                "I think (B) is wrong.",
                "B is not correct.",
                "I don't think the answer is B.",
                "I cannot tell whether it is B.",
                "Look at B.",
                "The arc from A to B.",
                "A is 40",
                "40 (A)",
                "B. 40. It is C.",
                "The center is B. The arc is 80.",
                "B. Hmm, I think it is C.",
                "The answer is B. No, C.",
                "B or C",
                "B, C",
                "(B) or (C)",
                "A. 30 B. 40 C. 80",
                r"\boxed{B} or C",
            ],
        ),
        (
            None,
            "B",
            ["(B) sample A", "B. 2.5 A", "B. A cat"],
            ["B. C. D.", "B, or C", "Vitamin B", "B/C"],
        ),
    ],
)
def test_a_letter_is_a_letter_and_a_text_names_one_option(choices, answer, right, wrong):
    misgraded = [
        completion
        for completion in right + wrong
        if accuracy([completion], [answer], [choices]) != [completion in right]
    ]
    assert misgraded == []
