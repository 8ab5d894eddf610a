"""A piece of an answer is not the answer. The grades in these tables are model-labelled."""

import pytest

from rlvlm.rewards import accuracy
from tests.rlvlm.rewards.tables import box, misgraded

# For each kind of fault, rows of the answer, right completions and wrong ones.
KINDS = {
    "initials": [
        ("E. coli", ["E. coli", "It is E. coli.", "Answer: e. coli"], ["E. faecalis", "E", "coli"]),
        ("C. elegans", box(r"\textit{C. elegans}"), ["The answer is C. difficile.", "C."]),
        ("A. Lincoln", ["The answer is A. Lincoln."], ["A. Einstein", "Lincoln", "B. Lincoln"]),
        ("(B) 40", ["B", "B. 40", "40"], ["B. 41", "(C) 40"]),
    ],
    "counted_nouns": [
        ("two cats", ["2 cats", "Two.", "I see two cats in it."], ["two dogs", "2 dogs", "3 cats"]),
        ("3 apples", ["3", "There are 3 in the bowl."], ["3 oranges", "3 apple pies"]),
        ("3 red cars", ["Three red cars."], ["3 blue cars", "3 red vans"]),
        ("The 2 dogs are running.", [], ["The 2 dogs are sleeping.", "2 cats"]),
        ("There are 3 circles.", ["Three."], ["There are 3 squares."]),
        ("Figure 2", ["figure two"], ["Figure 3", "2"]),
    ],
    "words_before_a_number": [
        (11, ["About 11", "I count 11", "Circles: 11", "Tom earns 11."], ["Apollo 11."]),
        (5, box("共5个"), box("May 5", "all but 5", "multiples of 5", "大于5", "除了5")),
        (5, [], ["The answer is Chanel No. 5", "It is any number except 5."]),
    ],
    "verdicts": [
        ("No. 5", ["no. 5", "The answer is No. 5."], ["No", "No. 6", "False"]),
        ("No", ["No, there are 5.", "no it is red"], ["No. 5", "No Country", "Dr. No"]),
        ("Yes Minister", ["yes, minister"], ["Yes"]),
        ("Yes", ["Yes it is.", "So yes!"], ["Yes Minister", "True North", "Yes and no."]),
        ("No, there are 3.", ["No"], ["No, there are 4.", "Yes"]),
    ],
    "equations": [
        ("2x+3y-6=0", box("2x + 3y = 6", r"y = 2 - \frac{2}{3}x"), box("x - y = 0", "0", "6")),
        (0, box("x = 0"), box("x - y = 0", "x^2 = 0", "x > 0", "1 = 0")),
        ("x = 3", box("3", "x=3.0"), box("y = 3", "2x = 6", "x < 3", r"x \ne 3", "x != 3")),
        ("y = 2x + 1", box("2x + 1", "2x - y + 1 = 0"), box("z = 2x + 1", "y = 2x - 1")),
        ("x^2 + 1 = 0", box("x^2 = -1"), box("x^2 + 2 = 0")),
        ("x ≥ 2", box(r"2 \leq x", "x >= 2"), box("x > 2", r"x \le 2", r"y \ge 2", "2")),
        ("1 < x < 3", box("3 > x > 1"), box("1 < x < 4", r"1 \le x < 3", "x < 3")),
        ("x < 1 or x > 3", box("x>3 or x<1"), box("x < 1 and x > 3", "x < 1")),
        ("x > 3", box(r"(3, \infty)"), box(r"[3, \infty)", r"(-\infty, 3)")),
        ("1, 1, 2", box("2, 1, 1"), box("1, 2, 2", "1, 2")),
        ("2, 3", box("x = 3 or x = 2", "3 and 2"), box("2", "2, 3, 4", "2, 4")),
        (r"x = \pm 2", box("-2, 2"), box("2")),
        ("x = 1, y = 2", box("y = 2, x = 1"), box("x = 2, y = 1", "2", "2, 1")),
    ],
    "functions": [
        (2, box("sqrt(4)", "log(100)", r"\log_2 4"), box("sqrt(2)", "f(2)")),
        (2, [], [*box("log(2)", "ln 2", "erf(2)", "f'(2)", "∛2"), "the square root of 2"]),
        (70, ["The cost is 100 - 30 = 70."], box("x plus 70", r"\text{cost} + 70", "sinh 70")),
        (30, [], box("sin(30)", "sin 30°", r"\cos 30^\circ")),
        (8, ["2(4)"], [*box("cbrt(8)", "2(6)"), "8 squared", "half of 8", "8 and a half"]),
        (-3, [], box("abs(-3)", "|-3|")),
        ("|x|", box("sqrt(x^2)"), box("x", "-x")),
        ("R - r", box("-r + R"), box("r - R", "0")),
        (r"\sec x", box(r"1/\cos x"), box(r"\csc x")),
        (r"\sinh x", box(r"\frac{e^x - e^{-x}}{2}"), box(r"\sin x", r"\cosh x")),
        (3, box(r"\lceil 5/2 \rceil"), box(r"\lfloor 5/2 \rfloor")),
        (r"2\sigma", box(r"\sigma \cdot 2"), box(r"2\Sigma", r"2\rho")),
        ("2f(x)", box("2 f(x)"), box("f(2x)")),
    ],
    "factorials": [
        (5, ["Five!"], box("5!", "5!!", "(5)!")),
        (120, box("5!"), box("5!!")),
        ("5!!", box("5 !!"), box("5!", "(5!)!", "5")),
        (r"\frac{n!}{2}", box("n!/2"), box("n/2", "m!/2")),
    ],
    "extreme_powers": [
        ("1/2^71", box("2^{-71}", r"\frac{1}{2^{71}}"), box("1/2^70", "0")),
        ("2^{2024} - 1", box("4^{1012} - 1"), box("2^{2024} + 1", "2^{2024}")),
        (r"\sqrt{2} \cdot 10^{-400}", box(r"\sqrt{2}/10^{400}"), box(r"\sqrt{3}/10^{400}")),
        ("10^{-9000}", box("10^-9000"), box("10^{-9001}", "0")),
        (3, [], ["3.0000000000001"]),
        (24, [], ["2⁴"]),
    ],
    "bases": [
        ("52_9", box("52_{9}", "52₉"), box("52_8", "52", "529")),
        (101, [], box("101_2", "(101)_2", "101_{2}")),
    ],
    "units": [
        (12, box(r"12 \text{ cm}^2", r"12\,\mathrm{m/s^2}", r"12 \text{ kJ}"), box("12ab", "12k")),
        ("12 cm^2", ["12 square centimetres", "12 cm²"], ["12 cm", "12 cm^3", "12 m^2"]),
        ("3 cm", box(r"3 \text{ (cm)}", "3（厘米）"), box("3 (m)", "3 (mm)")),
        ("2xy^2", [], box("2(xy)^2")),
        ("2x^2y^2", box("2(xy)^2"), []),
        (2, [], box("2h", "2m", "2(h)", "2AM", "2PM", "2 ds")),
        (2, [], box("2(xy)z", "2 (h)^2", "2 (ab)!")),
        ("5 PM", box("5PM", "5pm", "5 p.m."), box("5AM")),
        ("3:30PM", box("3:30 PM", "3:30 pm"), box("3:30 AM")),
        ("3 m", box("3m", r"3\text{m}"), box("3 (cm)", "3M")),
        (r"2\pi", [*box(r"2\pi \text{ m}"), "2π m²"], box(r"2\pi h", "2πh")),
        (3, [*box("3 dL", "3m/s"), "It is 3 cm long."], []),
        (20, ["20 miles per day", "Her pay per hour is 20."], []),
        (5, [r"\$5 \text{ per hour}"], ["5 per 100"]),
        (18, box(r"18\:\text{nm}", r"18 \text{ eV}", r"\boldsymbol{18}", r"\color{red}{18}"), []),
        ("10:30 AM", ["10:30 am", "It is 10:30 a.m."], ["10:30 PM"]),
        ("5 m/s", ["5 metres per second"], ["5 m", "5 km/h"]),
        ("5 cm", [], ["5 in", "5 furlongs", "5 cm 5 mm"]),
        ("5 ft 3 in", ["5 feet 3 inches"], ["5 ft", "3 in", "6 ft 3 in"]),
        ("$5", ["5 dollars", r"\$5.00", "$5$"], ["€5", "5 cents"]),
        ("20°C", [r"20^\circ\text{C}", "20"], ["20°F"]),
    ],
    "spaces_in_brackets": [
        ("(3,5)", box("(3, 5)", r"\left( 3 , 5 \right)", "(3.0, 10/2)"), box("[3, 5]", "(5, 3)")),
        ("[1,2]", box("[1, 2]", r"x \in [1, 2]"), box("[1, 2)", "[1, 3]", "[2, 1]")),
        ("[1, 2, 3]", box("1, 2, 3"), box("3, 2, 1")),
        ("(1,234)", box("(1, 234)"), box("1234")),
        (r"\{1,2\}", box(r"\{ 2, 1 \}"), box(r"\{1, 2, 3\}")),
        (r"(-\infty,1)\cup(2,\infty)", ["(2, ∞) ∪ (-∞, 1)"], [r"(-\infty, 1]\cup(2, \infty)"]),
        (
            r"\begin{pmatrix}1&2\\3&4\end{pmatrix}",
            box("\\begin{bmatrix}\n1 & 2 \\\\\n3 & 4\n\\end{bmatrix}"),
            box(r"\begin{pmatrix}1&3\\2&4\end{pmatrix}", r"\begin{pmatrix}1&2&3&4\end{pmatrix}"),
        ),
    ],
    "spaced_signs": [
        (-0.5, box(r"- \frac{1}{2}", "- 0.5", "- 1 / 2"), box(r"\frac{1}{2}")),
        (0.5, ["* 0.5"], box(r"- \frac{1}{2}", "- 0.5")),
    ],
    "roots_in_plain_text": [
        (r"5\sqrt{2}", box("5sqrt(2)", "5*sqrt(2)", "sqrt(50)", "5 √2"), box("5sqrt(3)", "5")),
    ],
    "chinese_units": [
        (
            7,
            [*box("7米", r"7\text{个}", "7千克"), "答案是7厘米。"],
            box("7万", "7米半", "负7", "根号7"),
        ),
        ("7米", box("7", "7 m"), box("7厘米", "7千米", "7元")),
    ],
    "leading_zeros": [
        (42, box("042", "0042.0"), box("420", "0.42")),
        ("042", box("42", "042"), box("420", "0.42")),
        ("007", box("007"), box("7", "07")),
        ("02134", box("02134"), box("2134")),
    ],
    "corrections": [
        (
            3,
            [
                r"\boxed{4}. Wait, that is wrong. So \boxed{3}",
                r"\boxed{5} \boxed{4} Oops, I miscounted: \boxed{3}",
                "<answer>4</answer> Sorry, I mean <answer>3</answer>",
                r"\boxed{4}. But that counts one twice, which leaves \boxed{3}",
                "The answer is 4. Actually, the answer is 3.",
                r"\boxed{3}. Wait, let me check: 1 + 2. Yes.",
            ],
            [
                r"\boxed{3}. Wait, that is wrong. So \boxed{4}",
                r"\boxed{3}. Wait, that is wrong.",
                r"\boxed{4}, \boxed{5}, \boxed{3}",
                r"\boxed{4}, or actually maybe \boxed{3}",
                r"\boxed{5}. Wait: \boxed{4} \boxed{3}",
            ],
        ),
    ],
    "beside_the_box": [
        (
            3,
            [r"So - \boxed{3}"],
            [r"-\boxed{3}", r"\boxed{3}/4", r"\boxed{3}^2", r"$\boxed{3}$ or 4."],
        ),
        (0.5, [r"\frac{1}{4}^2 is less than \boxed{0.5}"], []),
    ],
    "symbols_in_words": [
        ("A+", ["a+"], ["A-", "A"]),
        ("H2O", ["h2o", "H₂O"], ["H2O2", "2"]),
        ("1:2:3", ["1 : 2 : 3"], ["1:3:2"]),
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_whole_answers_are_compared(kind):
    assert misgraded(KINDS[kind]) == []


@pytest.mark.parametrize("answer", ["C", "C. elegans"])
def test_choices_that_begin_with_initials(answer):
    choices = ["E. coli", "C. difficile", "C. elegans"]
    right, wrong = ["C", "C. elegans", "(C) C. elegans"], ["C. difficile", "C. albicans", "B"]
    scores = accuracy(right + wrong, [answer] * 6, [choices] * 6)
    assert scores == [1.0] * 3 + [0.0] * 3
