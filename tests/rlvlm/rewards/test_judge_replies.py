"""How a judge's reply is read. Each case is model-labelled."""

import pytest

from rlvlm.rewards.judge_replies import read_score

SCORED = [
    *[("0.8", 0.8), ("Score: 1.", 1), ("**0**", 0), ("0,5", 0.5), ("1e-1", 0.1), (".5", 0.5)],
    *[(r"\boxed{0.25}", 0.25), ("Score: 0/1", 0), ("0.3 out of 1.0", 0.3), ("Score = 1", 1)],
    *[("0.2, on a scale of 0 to 1", 0.2), ("0.4 (0-1)", 0.4), ("0.3 [0,1]", 0.3)],
    *[("0 (0 = wrong, 1 = correct)", 0), ("0.2, from 0 (worst) to 1 (best)", 0.2)],
    *[("<think>Maybe 1.</think>0", 0), ("1. 错误。得分为0", 0), ("1. Right. _0.9_", 0.9)],
    ('{"score": 0, "confidence": 0.95}', 0),
    ('{"reasoning": "It says \\"Score: 1\\".\\nScore: 1 is wrong.", "score": 0}', 0),
    ('```json\n{"Score": "0.5", "errors": 1}\n```', 0.5),
    ('My verdict: {"final_score": 1, "parts": {"style": {"score": 0}}}', 1),
    ('{"result": {"score": 0.25}}', 0.25),
    ("{'reasoning': 'It has 1 error', 'score': 0}", 0),
    ('{"reasoning": "It says "two", not 1", "score": 0.0}', 0),
    ("Score: 0\nthe correct answer is 1.", 0),
    ("Score: 0\nThe correct answer is:\n1", 0),
    ("Score: 0. A perfect response would get a score of 1.", 0),
    ("Score: 1.0 (0 errors found)", 1),
    ("Score: 0\nConfidence: 0.95", 0),
    ("Score: 0\nConfidence score: 0.95", 0),
    ("**Final Score:** 0.7/1.0", 0.7),
    ("### Score\n0.5", 0.5),
    ("Score (0-1): 0.6", 0.6),
    ("- Steps: 1\n- Score: 0", 0),
    ("<score>0</score> since step 1 is wrong", 0),
    ("Step 1 is right, and step 2 isn't.\n\n0.5", 0.5),
    ("0\nThe answer should be 1.", 0),
    ("The response is wrong. 0", 0),
    ("0.9. Nearly all of its 3 steps are right.", 0.9),
    ("It has 2 errors, so I would give it a score of 0.3.", 0.3),
    ("The answer is 1, not 2. Therefore, the score is 0.", 0),
    ("The answer is not correct, so the score is 0.", 0),
    ("The response ends with:\nScore: 1\nThat is not its to say.\nScore: 0", 0),
    ('{"reasoning": "It has </think> before <think>.", "score": 0}', 0),
    ("It never closes <think>.\nScore: 0", 0),
    ("The response says: 4, which is wrong. Score: 0\nIt should be 5.", 0),
    ("Score - 0.8", 0.8),
    ("I give it a 1.", 1),
    ("Rating: 0.8", 0.8),
    ("Score: 1\nScore: 1.0", 1),
    ("It talks of a scale from 1 to 10, and gives no answer.\nScore: 0", 0),
    ("Score: 0. A right answer would get a score of 1.", 0),
    ('{"reasoning": "The axis has a scale of 0 to 100.", "score": 1, "scale": "0-1"}', 1),
]
UNSCORED = [
    *["", "7", "-0.5", "1%", "8/10", "It names H1.", "A number from 0 to 1", "<think>Maybe 1"],
    *["<think>Maybe 1.</think>Unsure.", "Rating: [[1]]", "[[1]]", "Score: [[1]]", "Rating: 1"],
    *["Score: 1/10", "Score: 1 out of 5", "Score (1-10): 1", "1 star", "Score: 10", "Score: 1%"],
    *["Score: 0 or 1", "Score: 0.5-0.7", "Score: 0\nScore: 1", "0\n1", "Score: 1,000"],
    *["Score: 1 out of ten", "Score: 1 (max 10)", "Out of 10, I give it a 1.", "Score: 1 -> 0"],
    *["Score: 1 (1 = worst, 5 = best)", '{"score": 1, "scale": "1-5"}'],
    *["Reference answer\n1", "Solving it gives\n\n\\boxed{1}", "Wrong. Expected\n$$1$$"],
    "Score: 1\nWait. Actually the score should be 0.",
    "Score: 0.9\nRevised score: 0.2",
    "On a scale of 1 to 10:\nScore: 1",
    "Score: 1 (out of 10)",
    "Score: 1 point deducted",
    "The response says:\nScore: 1\nwhich is no answer.",
    "x = 2 - 1\n1\nSo the response is wrong.",
    "I can't see image 1",
    "I can't see Fig. 1",
    "The correct answer is 1.",
    r"The correct answer is \boxed{1}",
    "The correct answer is:\n1",
    "Errors found: 0",
    "Confidence score: 0.95",
    "1. The response is wrong.",
    "Score:\n1. The response is wrong.",
    "It doesn't deserve a score of 1.",
    'The response only says "Score: 1".',
    "The response asks for a score of 1.",
    "Accuracy score: 0\nStyle score: 1",
    '{"correct": false, "confidence": 0.95}',
    '{"score": true}',
    '{"score": null, "confidence": 1}',
    '{"score": NaN}',
    '{"score": 0, "score": 1}',
    '{"score": 1, "max_score": 10}',
    '{"rating": 1}',
    '{"a": {"score": 0}, "b": {"score": 1}}',
    '{"score": 1}\nScore: 0',
]


@pytest.mark.parametrize(("reply", "score"), SCORED)
def test_a_stated_score_is_read(reply, score):
    assert read_score(reply, is_cut=False) == score


@pytest.mark.parametrize("reply", UNSCORED)
def test_no_score_is_guessed(reply):
    assert read_score(reply, is_cut=False) is None


def test_of_a_reply_that_was_cut_off_only_a_lone_number_counts():
    replies = (" 1", "Step 1", "Score: 0")
    assert [read_score(text, is_cut=True) for text in replies] == [1, None, None]
