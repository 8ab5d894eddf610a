"""The guards that keep a grade quick. Nothing here is timed."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlvlm.rewards import accuracy
from rlvlm.rewards.graders import budget, maths


@pytest.fixture(autouse=True)
def fresh():
    maths.meaning.cache_clear()
    budget.seconds_left.set(budget.SECONDS)


@pytest.mark.parametrize(
    "formula",
    ["1E999999", "1e-999999", r"\sum_{i=1}^{10^9} i", r"\int_0^1 x^x dx", "5!!", "1+" * 200 + "1"],
)
def test_some_formulas_never_reach_the_parser(formula, monkeypatch):
    monkeypatch.setattr(maths, "_expression", pytest.fail)
    assert accuracy([rf"\boxed{{{formula}}}"], [3]) == [0.0]


@pytest.mark.parametrize(
    "formula",
    [
        "10^{10^{10}}",
        "9^{9^{9^{9}}}",
        "9^{99999999}",
        "2^{999*999*999}",
        "((9^{999})^{999})^{999}",
        "e^{e^{e^{9}}}",
        "(99999)!",
        r"\binom{10^{9}}{5\times 10^{8}}",
        "2^{-9000}",
    ],
)
def test_huge_and_tiny_values_are_refused_before_they_are_worked_out(formula):
    budget.seconds_left.set(60)
    with pytest.raises(OverflowError):
        maths._expression(formula)


def spin():
    budget.seconds_left.set(0.02)
    with pytest.raises(budget.OutOfTime), budget.spending():
        while True:
            pass
    return budget.seconds_left.get()


def test_the_budget_ends_endless_work_on_any_thread():
    with ThreadPoolExecutor() as threads:
        assert spin() <= 0 and threads.submit(spin).result() <= 0


def test_a_completion_out_of_time_is_wrong_and_the_next_has_its_own_budget(monkeypatch):
    expression = maths._expression

    def slow_with_sevens(formula):
        if "7" in formula:
            spin()
        return expression(formula)

    monkeypatch.setattr(maths, "_expression", slow_with_sevens)
    assert accuracy([r"\boxed{21/7}", r"\boxed{6/2}"], [3, 3]) == [0.0, 1.0]


def test_plain_answers_never_import_sympy():
    code = "import sys; from rlvlm.rewards import accuracy\n"
    code += "assert accuracy(['Three circles', '4 cm', '(1, 2)'], [3, 4.0, '(1,2.0)']) == [1] * 3\n"
    code += "assert 'sympy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_huge_exponent_is_never_multiplied_out():
    """In a process of its own, so that a hang fails the test."""
    code = "from rlvlm.rewards import accuracy\n"
    code += r"assert accuracy([r'\boxed{1E999999}', r'\boxed{1E99999999999}'], [3, 3]) == [0, 0]"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_garbage_collection_spends_none_of_a_formulas_time():
    budget.seconds_left.set(budget.SECONDS)
    with budget.spending():
        assert not gc.isenabled()
    assert gc.isenabled()
