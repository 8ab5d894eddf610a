"""No second reading of a text wins over the plain one. The grades here are model-labelled."""

import pytest

from rlvlm.rewards import iou
from tests.rlvlm.rewards.tables import box, misgraded

# For each kind of fault, rows of the answer, right completions and wrong ones.
KINDS = {
    "refusals": [
        (
            2,
            ["The distance between the two towers is 2 km.", r"I cannot tell, but \boxed{2}"],
            [
                "I cannot tell how far apart the two towers are.",
                "I can’t tell. There are two towers.",
                "There are two towers, but I am unable to determine the distance.",
                "Sorry, I don't know which of the two you mean.",
                "It is impossible to say from 2 images.",
                "I need two more pictures.",
                "I can't measure the distance. The image shows two towers.",
                "The image is too blurry to measure: two towers.",
                "The image shows two towers, but no scale is given.",
                "There are two towers. However, the gap cannot be read.",
                "The height is not given. There are two towers.",
                "I do not have enough information. The image shows two towers.",
                "The answer is unknown. There are two towers.",
                "The answer is unclear from these two images.",
            ],
        ),
        (0, ["There is no red circle."], ["There is no way to tell.", "There is no image."]),
        (1, [], ["One moment, please.", "No one knows.", "One cannot be certain.", "Pick one."]),
        ("no", [], ["No idea.", "No, I cannot tell.", "I have no opinion."]),
        ("red", [], ["I cannot tell whether it is red.", "I'm unsure, the light is red."]),
        ("cannot be determined", ["Cannot be determined.", "Answer: cannot be determined"], []),
    ],
    "mentions": [
        (
            2,
            [
                "Two towers.",
                "Two towers are visible.",
                "2 is the answer.",
                "It is 2 since 1 is odd.",
            ],
            [
                "The two towers are far apart.",
                "Two towers are too far apart to measure.",
                "Look at the two towers.",
                "This is a picture of two towers.",
                "Let me count the 2 rows.",
                "So we need to add the 2 numbers.",
                "So first I look at row 2.",
                "The total is under 2.",
                "Two towers stand beside a wide river.",
                "x = 2, and since x is half of it, the total is 4.",
                "The question mentions two towers.",
                "1. Find the towers.\n2. Measure the gap.",
                "3. There are 2 rows.",
                "There are 3 circles. Each has 2 dots.",
                "There are 2 red circles. Adding the blue one brings it to 3.",
                "There are 2 apples. 1 is eaten and 1 is left.",
            ],
        ),
    ],
    "what_follows_a_marked_answer": [
        (
            3,
            [
                r"\boxed{3}. Wait, check: 2+1=3. Yes.",
                r"So the answer is \boxed{3}. Actually, this matches the chart.",
                r"There are \boxed{3} cats, no dogs.",
            ],
            [
                *(f"The answer is 3. {other} 4." for other in ("Alternatively,", "It may be")),
                *(f"The answer is 3. {other} 4." for other in ("Possibly", "I mean")),
                r"\boxed{3}, no, it's 4",
                r"\boxed{3}, which is wrong.",
                "\\boxed{3}\nActually, it's 4.",
                "\\[\n\\boxed{3}\n\\]\nOr 4.",
                "\\boxed{3}\n\nWait, that's not it. The answer is 4.",
                "<answer>3</answer> or 4",
            ],
        ),
        (
            "B",
            [
                "\\boxed{B}\n\nA says cat, which is wrong.",
                "The answer is B. Option A is 40, which is wrong.",
            ],
            [r"\boxed{B}. No, C."],
        ),
    ],
    "a_lack_that_is_no_count": [
        (
            0,
            ["There are no cats in the chart.", "I see no red cars."],
            [
                "There is no answer.",
                "There is no information about cats in the chart.",
                "There is no picture attached.",
                "There are no images attached.",
                "I see no data.",
            ],
        ),
    ],
    "half_of_an_answer": [
        ("No, there are 3.", ["No."], ["3", "Yes"]),
        (
            "red",
            ["It is red."],
            ["It is red. Dark blue.", "It is red. Actually it looks blue to me."],
        ),
    ],
    "negations": [
        (
            3,
            [],
            [r"It can't be \boxed{3}", r"It will not be \boxed{3}.", r"It cannot be \boxed{3}"],
        ),
        (
            3,
            ["It is not 4, so it is 3."],
            [
                "There aren't 3 circles.",
                "I don't think there are 3 circles.",
                "It is not exactly 3.",
                "3 is not the answer.",
                "3 is wrong.",
                "I think 3 is wrong.",
                "It is unlikely to be 3.",
                r"\boxed{3} is wrong.",
                "I don't think the answer is 3.",
                "The wrong answer is 3.",
                "The answer is 3, which is wrong.",
                "The answer is 3. Actually, it's 4.",
                "There are 3. No, 4.",
                "The answer is 3. I was wrong and the answer is 4.",
                r"\boxed{3}. Oops, it's 4.",
                r"The answer is not \boxed{3}.",
                r"\boxed{3}. No wait, it is 4.",
                r"\boxed{\text{not } 3}",
            ],
        ),
        ("yes", [], ["I would not say yes.", "It isn't true.", "Not yes."]),
        ("red", ["It is red, not blue."], ["I doubt it is red.", "Nobody says red.", "Not red."]),
    ],
    "hedges_and_questions": [
        (
            3,
            ["How many? There are 3.", "I think there are 3.", "There are 3. Anything else?"],
            [
                "Are there 3 circles?",
                "3?",
                r"Is it \boxed{3}?",
                "Is the answer 3?",
                "Maybe 3.",
                "Maybe the answer is 3.",
                "The answer is 3. Maybe the answer is 4.",
                "There are 3 circles, with 4 in all.",
                "There might be three.",
                "It could be 3.",
                "If there are 3 circles, I am done.",
                "Suppose x = 3.",
                "There are 3 at most.",
            ],
        ),
        ("yes", [], ["Yes?", "Is it true?", "Maybe yes.", "Yes. Or maybe not."]),
        ("red", [], ["Red?", "Is it red?", "Perhaps it is red.", "It might be red."]),
    ],
    "ranges": [
        ("3.5-4.5", [*box("3.5 - 4.5", "3.5–4.5"), "3.5 to 4.5"], box("1.5-2.5", "-1", "4")),
        (-1, [], box("1.5-2.5", "(3-4)", "[1.5 - 2.5]", ".5-1.5", "-3--2")),
        ("10-20%", box(r"10\%-20\%", r"10 \text{ to } 20\%"), box(r"20-30\%", r"-10\%")),
        ("5-7 cm", ["5 cm to 7 cm"], ["6-8 cm", "5-7 m"]),
        ("1k-2k", ["1k - 2k"], ["3k-4k"]),
        ("1/4-1/2", [], ["1/2-3/4"]),
        ("1,000-2,000", ["1000-2000"], ["2,000-3,000"]),
    ],
    "dates_scores_ratios_and_sizes": [
        ("01/02", ["01/02"], ["02/04", "0.5"]),
        ("2019/20", ["2019/20"], ["100.95"]),
        ("2:1", ["2 : 1", r"2\colon 1"], ["4:2", "2", "1:2"]),
        (2, [], ["6:3", "3-1"]),
        ("3 x 4", ["3 × 4"], ["2 x 6", "12"]),
    ],
    "lists": [
        (
            "[Peru, Chile]",
            ["Peru, Chile", "Peru and Chile", "['Peru', 'Chile']", 'Answer: ["Peru", "Chile"]'],
            ["Peru", "Peru or Chile", "Peru, Cuba", "Peru, Chile, Cuba"],
        ),
        ("Peru, Chile", box("[Peru, Chile]", r"\text{Peru}, \text{Chile}"), ["[Chile]"]),
        ("['2019', '2020']", ["2019, 2020", "[2019, 2020]"], ["2019", "2019, 2021"]),
        ("[10%, 20%]", ["10%, 20%"], ["10%, 30%"]),
        ("(3, 5)", ["3 and 5"], ["3 or 5"]),
        ("[3, 5]", ["3 and 5"], ["3 or 5"]),
        (3, [], box("1 → 3", r"x \to 3")),
        ("[Peru]", ["Peru"], ["Chile"]),
        ("[a, b]", ["[a,b]"], ["(a, b)", "[a, b)"]),
    ],
    "latex_spacing": [
        (12500, box(r"12,\! 500", r"12{,}\!500", r"12\;500", r"12\ 500", "12~500"), box("12, 500")),
        (12500, box(r"12\thinspace 500", r"12\, 500", r"\$12,\!500"), box(r"12\quad 500")),
        ("1/2", box(r"\!\cfrac{1}{2}", r"\bigl(\tfrac12\bigr)", r"\hspace{1em}0.5"), []),
    ],
    "latex_text": [
        (8, box(r"8\textnormal{ km}", r"8~\mathsf{km}", r"8\,{\rm km}", r"\texttt{8}"), []),
        (8, box(r"\textbf{\textit{8}}", r"\textcolor{red}{8}", r"8\textdegree", r"\bm{8}"), []),
        ("8 m", [], box(r"8\textnormal{ km}")),
    ],
    "latex_relations": [
        ("x < 3", [r"x \lt 3", r"3 \gt x"], [r"x \gt 3", r"x \leqq 3"]),
        ("x ≠ 3", box(r"x \not= 3", r"x \neq 3"), box("x = 3")),
        ("|x| ≤ 3", box(r"\lvert x \rvert \leqq 3"), box(r"x \le 3")),
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_plain_reading_decides(kind):
    assert misgraded(KINDS[kind]) == []


def test_a_box_that_is_denied_or_asked_about_is_not_paid():
    right = [
        "It is not on the left. It is at [0, 0, 10, 10].",
        '{"label": "Do not enter?", "bbox_2d": [0, 0, 10, 10]}',
        "The man with no hat is at [0, 0, 10, 10].",
    ]
    wrong = ["It is not at [0, 0, 10, 10].", "Is it at [0, 0, 10, 10]?"]
    assert iou(right + wrong, [[0, 0, 10, 10]] * 5) == [1, 1, 1, 0, 0]
