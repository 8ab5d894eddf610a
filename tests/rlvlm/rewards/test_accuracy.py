"""The grades in these tables are model-labelled."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rlvlm.rewards import accuracy

# The answer, completions that are right, and completions that are wrong.
CASES = [
    (
        3,
        [
            " 3.",
            "Three.",
            "3.0",
            "**3**",
            "(3)",
            "There are three circles in the image.",
            "There are 3 circles in the",
            "There are three circles in the image. The first one is",
            "The image shows three circles, each one a different colour.",
            "I see 3 circles. One of them is red.",
            "There are three circles: two red and one blue.",
            "There are 3 red circles.",
            "The hand is showing the digit 3.",
            "Tom has 5 apples and eats 2, so he keeps 3.",
            "5 - 2 = 3\nTom keeps 3 apples.",
            "Final answer: The answer is 3.",
            "Answer: 3 days after the first meeting",
            "1 + 2 = 3",
            "x = 3",
            "It is 3, not 4.",
            "The answer is 3. That took 2 tries.",
            "Answer: let me count.\nI find 3.",
            "**Final Answer:**\n3",
            "#### Step 1\nCount the 2 rows.\n#### 3",
            r"First 5, then \boxed{3}. So \boxed{3.0}",
            r"<think>Is it \boxed{4}?</think><answer>\boxed{3}</answer>",
            "<answer>3",
            r"\boxed{\sqrt{9}}",
            "3<|im_end|>",
        ],
        [
            "",
            "4",
            "13",
            "-3",
            "3.5",
            "1/3",
            "3x",
            "√3",
            "3π",
            "3^2",
            "3 million",
            "Thirty-three",
            "3 or 4",
            "4 or 3",
            "Three or four.",
            "3 or more",
            "1 2 3 4",
            "1 2 3",
            "3 2 1",
            "1, 2, 3",
            "1,2,3",
            "1\n2\n3",
            "1. 2. 3.",
            "3-4",
            "Between 2 and 3.",
            "It is not 3.",
            "More than 3.",
            "It is 4. Or maybe 3.",
            "There are 4 circles. There are 3 circles.",
            "There are 3 circles. The count is 4",
            "x = 4, x = 3",
            "x = 3 or x = 4",
            "The answer is 4. The answer is 3.",
            "The answer is 3 or 4.",
            r"\boxed{4} \boxed{3}",
            r"\boxed{3} \boxed{4}",
            r"\boxed{3, 4}",
            r"\boxed{3 \text{ or } 4}",
            r"\boxed{\pm 3}",
            r"<answer>4</answer> \boxed{3}",
            "<answer>4</answer><answer>3</answer>",
            "#### 4\n#### 3",
            "<think>It may be 3",
            "<think>3</think>",
        ],
    ),
    (0, ["0", "Zero.", "There are no circles.", "None."], ["", "1", "I have no idea."]),
    (1, ["One.", "There is one circle.", "There is only one."], ["The red one.", "Two."]),
    (7, ["7", "seven", "$7.00"], ["7.01", "seventeen"]),
    (21, ["The answer is twenty-one", "Twenty one."], ["twenty", "one hundred and twenty-one"]),
    (-5, ["-5", "−5", "minus five", "-$5"], ["5"]),
    ("1,234", ["1234", r"\boxed{1{,}234}"], ["234"]),
    (2500000, ["2.5 million", "2,500,000", r"2.5 \times 10^6", "2.5e6"], ["2.5", "2500001"]),
    (1e-7, ["0.0000001", "10^{-7}"], ["0", "0.0000002", "10^{-8}"]),
    (0.1 + 0.2, ["0.3"], ["0.31"]),
    ("140°", ["140", r"$140^\circ$", "140 degrees", r"m\angle A = 140^{\circ}"], ["40°"]),
    ("5 cm", ["5", "5cm", r"\boxed{5 \text{ cm}}", "It is 5 centimetres long."], ["5 m", "6 cm"]),
    (12, ["12 cm^2", "12 m²", "The area is 12 square units.", "12 km/h"], ["2"]),
    ("50%", ["50", r"50\%", "0.5", "50 percent"], ["0.5%", "5%"]),
    ("2√3", [r"\boxed{2\sqrt{3}}", r"It is $\sqrt{12}$.", r"2 \sqrt 3", "3.46"], ["2", "3.5"]),
    (r"\frac{1}{2}", ["0.5", "1/2", "½", r"\dfrac{2}{4}", r"\frac12"], ["1", "2", "1/3"]),
    ("1/3", ["0.33", "0.3333"], ["0.3", "0.34"]),
    (3.5, ["3 1/2", r"3\frac{1}{2}", "7/2"], ["3"]),
    (r"4\pi", ["4π", "4 pi", r"The area is \(4\pi\) cm^2."], ["4"]),
    ("x^2+2x+1", [r"\boxed{(x+1)^2}", "The result is $(x+1)^2$."], ["x^2+1", "1"]),
    ("y = 2x + 1", ["y = 1 + 2x"], ["y = 2x"]),
    ("(1, 2)", ["(1,2)", "The point is (1, 2)."], ["(2, 1)", "2"]),
    ("3:30", ["It is 3:30."], ["3:45", "6:60"]),
    ("2024-01-05", ["2024-01-05"], ["2024-05-01", "2018"]),
    ("007", ["007", "The code is 007."], ["7"]),
    (
        "(B)",
        ["B", "b", "(B) 40", "B. 40", "The answer is B.", r"\boxed{\text{B}}", "A cat, so B."],
        ["A", "A or B", "A B C D", "A. 30\nB. 40", "Not B.", "Because", r"\boxed{A}\boxed{B}"],
    ),
    ("A", ["A", "Option A is right.", "A. a cat", "Answer: (a)"], ["A cat sits there.", "B"]),
    ("yes", ["Yes.", "Yes, there are no cats.", "True"], ["No.", "yes or no", "Yes. No.", ""]),
    ("yes", ["Yes, there is a dog, but no cat."], ["Yes, but I cannot tell."]),
    (False, ["No, it is red.", "false", "That is not true."], ["Yes", "no or yes"]),
    (
        "red",
        ["Red.", "The circle is red.", "Red. It stands out from the rest.", "<answer>RED</answer>"],
        ["blue", "red or blue", "red, blue", "It is not red.", "It is blue. It is red.", "bored"],
    ),
    ("Boeing 747", ["It is a Boeing 747."], ["747", "Airbus 747"]),
    ("NA", ["NA"], ["", "0"]),
    ("北京", ["北京。"], ["上海"]),
    (["sofa", "couch"], ["A couch.", "sofa"], ["chair"]),
    ("9 * 2 = <<9*2=18>>18 dollars\n#### 18", ["$18"], ["9"]),
    ("<think>2 and 1</think> <answer> 3 </answer>", ["Three"], ["2"]),
    ("There are 3 circles.", ["3"], ["4"]),
    ("The car travels 60 miles.", ["60"], ["6", "The bus travels 60 km."]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), CASES, ids=[ascii(c[0]) for c in CASES])
def test_grades_as_a_person_would(answer, right, wrong):
    completions = right + wrong
    scores = accuracy(completions, [answer] * len(completions))
    assert [c for c, score in zip(completions, scores, strict=True) if score != (c in right)] == []


@pytest.mark.parametrize("answer", ["D", "80"])
@pytest.mark.parametrize("choices", [["30", "40", "60", "80"], {"A": 30, "B": 40, "D": 80}])
def test_a_choice_by_its_letter_or_its_text(answer, choices):
    right = ["D", "80°", "(D) 80", "So arc AB is 80.", "In circle A, the arc is 80."]
    wrong = ["B", "40", "B. 80", "D. 40", "40 or 80", "B or D"]
    count = len(right + wrong)
    scores = accuracy(right + wrong, [answer] * count, [choices] * count)
    assert scores == [1.0] * len(right) + [0.0] * len(wrong)


def test_a_row_without_an_answer_gets_no_score():
    assert accuracy(["3"] * 4, [None, "", float("nan"), []]) == [None] * 4


def test_an_answer_it_cannot_read_is_an_error():
    with pytest.raises(TypeError, match="can't grade"):
        accuracy(["3"], [{"count": 3}])


@pytest.mark.parametrize("answer", [0, "1", 2])
def test_an_index_into_the_choices_is_an_error(answer):
    with pytest.raises(ValueError, match="not an index"):
        accuracy(["B"], [answer], [["cat", "dog"]])
    assert accuracy(["B", "C"], [2, 2], [[1, 2, 3]] * 2) == [1, 0]


def test_maths_works_off_the_main_thread():
    with ThreadPoolExecutor() as threads:
        assert threads.submit(accuracy, [r"\sqrt{50}"], ["5√2"]).result() == [1.0]


@pytest.mark.parametrize("formula", ["9^{9^{9^9}}", "9^{99999999}", "(99999)!", "(" * 50 + "x"])
def test_explosive_formulas_are_just_wrong(formula):
    assert accuracy([rf"\boxed{{{formula}}}"] * 2, [3, "x+1"]) == [0.0, 0.0]


@pytest.mark.parametrize(
    "piece", ["9", " ", "1 ", "{", r"\boxed{", r"\boxed{1}", "<answer>", "answer is ", "one ", "1+"]
)
def test_long_repetition_is_just_wrong(piece):
    assert accuracy([piece * 20_000] * 3, [3, "B", "red"]) == [0.0] * 3
