"""Tables of grades, whose rows hold an answer, its right completions and its wrong ones."""

from rlvlm.rewards import accuracy


def box(*answers):
    return [rf"\boxed{{{answer}}}" for answer in answers]


def misgraded(rows):
    return [
        (answer, completion)
        for answer, right, wrong in rows
        for completion in right + wrong
        if accuracy([completion], [answer]) != [completion in right]
    ]
