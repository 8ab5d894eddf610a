"""Real Gymnasium environments, through the runner that an episode's process has."""

import random
import shutil
import sys

import gymnasium
import numpy as np
import pytest
import yaml

from rlvlm.data.rows import Row
from rlvlm.env import InvalidAction
from rlvlm.env.loading import FromPython, list_code
from rlvlm.env.row_arguments import GROUP_SEEDS
from rlvlm.env.runner import EnvRunner
from rlvlm.errors import UserError
from rlvlm.screens.replies import named_in
from rlvlm.settings.data import DataSettings
from rlvlm.settings.env import EnvSettings
from rlvlm.trainer.inputs.composition import compose
from rlvlm.trainer.storage.origin import settings_to_evaluate, write_origin
from tests.conftest import ROOT

MOVES = ["left", "down", "right", "up"]
LAKE = {"desc": ["SF", "HG"], "is_slippery": False}
DIAL = """
import gymnasium, numpy as np

class Dial(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}
    action_space = gymnasium.spaces.Discrete(3, start=-1)
    observation_space = gymnasium.spaces.Discrete(1)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, action, False, action == 0, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

gymnasium.register("Dial-v0", Dial)
"""


def runner_of(factory, **settings):
    code = list_code(EnvSettings(**settings), FromPython(factory=factory))
    runner = EnvRunner(code, DataSettings())
    runner.describe()
    return runner


def reset(runner, group_seed=0, episode_seed=0, name="", **columns):
    return runner.reset(name, Row(0, [], [], [], [], None, "", columns), episode_seed, group_seed)


def test_the_frames_and_rewards_are_those_of_gymnasium_itself():
    runner = runner_of("gym:FrozenLake-v1", kwargs=LAKE, actions=MOVES)
    plain = gymnasium.make("FrozenLake-v1", render_mode="rgb_array", **LAKE)
    plain.reset(seed=3)
    frame, question = reset(runner, seed=3)
    assert np.array_equal(frame, plain.render()) and "left, down, right, up" in question
    plain.step(2)
    (frame, _), *rest = runner.step("Right!")
    assert np.array_equal(frame, plain.render()) and rest == [0, False, False]
    assert runner.step("down") == ([], 1, True, False)


@pytest.mark.parametrize(("reply", "cause"), [("jump", "no action"), ("down, right", "several")])
def test_an_unreadable_action_is_shown_as_an_error_and_moves_nothing(reply, cause):
    runner = runner_of("gym:FrozenLake-v1", kwargs=LAKE, actions=MOVES)
    start = reset(runner)
    (error, *shown), *rest = runner.step(reply)
    assert error.startswith("Error: ") and cause in error
    assert shown == start and rest == [0, False, True]
    assert [runner.step(move)[1] for move in ("right", "down")] == [0, 1]


@pytest.mark.parametrize(
    ("reply", "names"),
    [
        (" **Left.**", ["left"]),
        ("I will go down now", ["down"]),
        ("down down", ["down"]),
        ("Left is a hole, and up is a wall. Down.", ["down"]),
        ("<think>left or up?</think>right", ["right"]),
        ("Not left. <answer>UP</answer>", ["up"]),
        (r"Not left: \boxed{\text{up}}", ["up"]),
        ("Thought: left is a hole\n**Action:** move right", ["right"]),
        ('{"why": "left is a hole", "action": "up"}', ["up"]),
        ("The last action: left failed.\nDown.", ["down"]),
        ("Previous action: left\nAction: down", ["down"]),
        ("Action: left. That is right.", ["left"]),
        ("Final answer: up", ["up"]),
        ("Not left.\nAction:\n```text\nup\n```", ["up"]),
        ("Not left.\nAction:\n```\nup\n```\nLeft is a hole.", ["up"]),
        ("- Thought: left is a hole\n- Action: down\n- Reason: up is a wall", ["down"]),
        ("Left is a hole.\n2) Action: move down", ["down"]),
        ("Chosen action: go down\nLeft is a hole.", ["down"]),
        ("Action: 1. down\nLeft is a hole.", ["down"]),
        ("Action: jump\nLeft is a hole.", []),
        ("Pick_Up", ["pick up"]),
        ("up or down", ["up", "down"]),
        ("up\ndown", ["up", "down"]),
        ("<answer>left, up</answer>", ["left", "up"]),
        ("<think>I go left", []),
        ("upright", []),
        ("", []),
    ],
)
def test_what_a_reply_names(reply, names):
    assert named_in(reply, [*MOVES, "pick up"]) == names


def test_nonsense_costs_as_much_as_any_move_where_moves_cost():
    runner = runner_of("gym:MountainCar-v0")
    reset(runner)
    assert runner.step("hello")[1] == runner.step("1")[1] == -1
    reset(runner)
    assert runner.step("1")[1] == runner.step("hello")[1] == -1


def test_nonsense_needs_no_second_simulator_and_leaves_the_game_as_it_was(monkeypatch):
    def frames(*replies):
        reset(runner := runner_of("gym:CartPole-v1"), seed=3)
        with monkeypatch.context() as patch:
            patch.delattr(gymnasium, "make")
            return [runner.step(reply)[0][-2].tobytes() for reply in replies]

    assert frames("hello", "0", "hello", "0", "0")[3:] == frames("0", "0", "0")[1:]


def test_a_groups_episodes_start_alike_and_groups_differ():
    runner = runner_of("gym:FrozenLake-v1", kwargs={"desc": ["SSS", "SGS", "SSS"]})
    assert len({reset(runner, 2**61, episode)[0].tobytes() for episode in range(4)}) == 1
    assert len({reset(runner, group)[0].tobytes() for group in range(6)}) > 1


@pytest.mark.parametrize("column", [7, "7", 7.0, np.int64(7)])
def test_a_rows_seed_replaces_the_groups(column):
    class Seeded:
        def reset(self, seed):
            return repr(seed), {}

    runner = runner_of(Seeded)
    assert reset(runner, 2**61, seed=column) == ["7"]
    assert int(reset(runner, 7, seed=None)[0]) in GROUP_SEEDS


def test_a_class_of_your_own_gets_kwargs_and_may_refuse_an_action():
    class Echo:
        def __init__(self, word):
            self.word = word

        def reset(self, **row):
            return f"{sorted(row)} {random.random()}"

        def step(self, text):
            if text != self.word:
                raise InvalidAction(f"say {self.word}")
            return None, 1, False, True, {}

    runner = runner_of(Echo, kwargs={"word": "hi"})
    assert reset(runner)[0].startswith("['prompt']")  # No seed that it didn't name.
    assert runner.step("no") == (["Error: say hi"], 0, False, True)
    assert runner.step("hi") == ([], 1, True, False)
    with pytest.raises(UserError, match="env.kwargs: Echo .*'wrod'. It takes word"):
        runner_of(Echo, kwargs={"wrod": "hi"})


@pytest.mark.parametrize("source", ["dial", "{folder}/dial.py"])
def test_an_id_that_a_module_registers_with_actions_from_minus_one(source, tmp_path, monkeypatch):
    (tmp_path / "dial.py").write_text(DIAL)
    monkeypatch.syspath_prepend(tmp_path)
    name = f"gym:{source.format(folder=tmp_path)}:Dial-v0"
    try:
        for actions, replies in [
            (["less", "stop", "more"], ["less", "more", "stop"]),
            ({"more": 1, "less": -1, "stop": 0}, ["less", "more", "stop"]),
            (None, ["-1", "1.", "0"]),
        ]:
            reset(runner := runner_of(name, actions=actions))
            assert [runner.step(r)[1:3] for r in replies] == [(-1, False), (1, False), (0, True)]
    finally:
        del gymnasium.registry["Dial-v0"]
        sys.modules.pop("dial", None)


def test_each_of_several_factories_takes_its_own_options():
    overrides = ["env.factory={lake:'gym:FrozenLake-v1',pole:'gym:CartPole-v1'}", "model.path=any"]
    overrides += ["env.kwargs.lake.map_name=8x8", "env.actions={pole:[west,east]}"]
    runner = EnvRunner(list_code(compose(overrides).env, FromPython()), DataSettings())
    frame, question = reset(runner, name="lake")
    assert frame.size == (512, 512) and "0, 1, 2, 3" in question
    assert "west, east" in reset(runner, name="pole")[1]


@pytest.mark.parametrize(
    ("factory", "settings", "message"),
    [
        ("gym:FrozenLak-v1", {}, "Did you mean: `FrozenLake`"),
        ("gym:no_such_library:Maze-v0", {}, "No module named 'no_such_library'"),
        ("gym:LunarLander-v3", {}, "Box2D is not installed"),
        ("gym:FrozenLake-v1", {"kwargs": {"slippery": 0}}, "env.kwargs=.*argument 'slippery'"),
        ("gym:FrozenLake-v1", {"kwargs": {"render_mode": "ansi"}}, "needs the render_mode"),
        ("gym:Pendulum-v1", {}, r"are Box\(.*not Discrete"),
        ("gym:FrozenLake-v1", {"actions": MOVES[:3]}, "has 3 names, but .* has 4 actions"),
        ("gym:FrozenLake-v1", {"actions": {"up": 4}}, "up is 4, but .* from 0 to 3"),
        ("gym:CartPole-v1", {"actions": ["Go", "go!"]}, "two names read as 'go'"),
        ("gym:CartPole-v1", {"actions": [True, False]}, "put quotes"),
        ("rlvlm.env.labels:Labels", {"actions": MOVES}, "only for env.factory=gym:ID"),
        (None, {"kwargs": LAKE}, "no env.factory"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mistake_shows_before_the_run(factory, settings, message):
    with pytest.raises(UserError, match=message):
        runner_of(factory, **settings)


def test_without_gymnasium_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    monkeypatch.delitem(sys.modules, "rlvlm.screens.gym", raising=False)
    with pytest.raises(UserError, match=r"^env.factory=gym:ID needs Gymnasium.*rlvlm\[gym\]"):
        runner_of("gym:FrozenLake-v1")


def test_eval_finds_a_runs_own_file_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "dial.py").write_text(DIAL)
    shutil.copytree(ROOT / "tests/stored/format_2/episodes", run := tmp_path / "run")
    values = yaml.safe_load(text := (run / "config.yaml").read_text())
    (run / "config.yaml").write_text(text.replace(values["env"]["factory"], "gym:dial.py:Dial-v0"))
    monkeypatch.chdir(tmp_path)
    write_origin(run, [])
    monkeypatch.chdir(run)
    found = settings_to_evaluate(run, {"model.path"})["env"]["factory"]
    assert found == f"gym:{tmp_path}/dial.py:Dial-v0"
