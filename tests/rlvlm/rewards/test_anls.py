import pytest

from rlvlm import rewards


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (" Coca  COLA\n", "coca cola", 1),
        ("sitting", "kitten", 1 - 3 / 7),
        ("CocaCola", ["Pepsi", "Coca Cola", "Coca Cola Company"], 1 - 1 / 9),
        ("abcx", "abcd", 0.75),
        ("abxx", "abcd", 0),
        ("", "abcd", 0),
        ("1998", 1999, 0.75),
        ("one", "1", 0),
        ("The answer is Paris.", "Paris", 1),
        ('The answer is "Paris".', "Paris", 1),
        ("The answer is Acme Inc. of Ohio", "Acme Inc. of Ohio", 1),
        ("<think>Rome?</think><answer>Paris</answer><|im_end|>", "Paris", 1),
        (r"So \boxed{\text{AT\&T}}.", "AT&T", 1),
        ("<think>Paris", "Paris", 0),
        (r"\boxed{Rome} \boxed{Paris}", "Paris", 0),
        pytest.param("Paris " * 20_000, "Paris", 0, id="long"),
    ],
)
def test_anls(completion, answer, expected):
    assert rewards.anls([completion], [answer]) == [pytest.approx(expected)]


def test_a_row_without_an_answer_gets_no_score():
    assert rewards.anls(["a"] * 3, [None, "", []]) == [None] * 3


def test_only_the_last_turn_counts():
    whole, last = [r"\boxed{Rome} \boxed{Paris}"] * 2, [r"\boxed{Paris}"] * 2
    scores = rewards.anls(whole, ["Paris"] * 2, last_turn=last, last_turn_prefix=["", "<think>"])
    assert scores == [1, 0]
