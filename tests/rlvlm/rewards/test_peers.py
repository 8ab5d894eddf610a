"""Files in the shapes that verl, ms-swift and VLM-R1 ship."""

import pytest

from rlvlm.errors import UserError
from rlvlm.settings.reward import RewardSettings
from tests.scoring import RewardRequest, Scorer


def score(folder, files, names, group, **settings):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    specs = [f"{folder}/{name}" for name in names]
    with Scorer(RewardSettings(specs, processes=1, **settings)) as scorer:
        scorer.decide([group])
        return scorer.score([group]), [reward.convention for reward in scorer.rewards]


VERL = {
    "trainer/__init__.py": "import a_library_that_is_absent",
    "trainer/text.py": "def tidy(text): return text.strip()",
    "trainer/scores.v2/__init__.py": """
FULL = 1.0
def routed(data_source, solution_str, ground_truth, extra_info=None):
    from . import exact
    return getattr(exact, data_source)(solution_str, ground_truth)
""",
    "trainer/scores.v2/exact.py": """
from ..text import tidy
from . import FULL
def geometry(predict_str: str, ground_truth: str, partial: float = 0.1):
    return FULL * (tidy(predict_str) == ground_truth)
def explained(model_output, ground_truth):
    return tidy(model_output) == ground_truth, True, "why"
def renamed(data_source, llm_solution, ground_truth, extra_info=None):
    return geometry(llm_solution, ground_truth)
def program(completion, test_cases, continuous=False):
    return geometry(completion, test_cases), [{}]
""",
    "trainer/scores.v2/batch.py": """
from .exact import geometry
def batched(data_sources, solution_strs, ground_truths, extra_infos):
    return list(map(geometry, solution_strs, ground_truths))
""",
}


def test_verls_signatures_and_relative_imports(tmp_path):
    names = [f"exact.py:{name}" for name in ("geometry", "explained", "renamed", "program")]
    names = [f"trainer/scores.v2/{n}" for n in (*names, "__init__.py:routed", "batch.py:batched")]
    columns = {"answer": "7", "data_source": "geometry"}
    group = RewardRequest(0, "?", [" 7", "8"], [[0], [0]], columns)
    scores, conventions = score(tmp_path, VERL, names, group)
    assert list(scores.parts.values()) == [[[1, 0]]] * 6
    assert conventions == ["verl"] * 5 + ["verl_batch"]


SWIFT = """
from swift.plugin import ORM, AsyncORM, orms, rm_plugins
from swift.plugin.rm_plugin import DefaultRMPlugin
from swift.utils import get_logger

get_logger().debug("loading")

class Exact(ORM):
    def __call__(self, completions, solution, **kwargs):
        return [c == s for c, s in zip(completions, solution)]

class Length(ORM):
    def __init__(self, args=None, **kwargs):
        super().__init__(args)
        self.scale = args.repetition_n_grams / args.longest
    def __call__(self, completions, **kwargs):
        return [len(ids) * self.scale for ids in kwargs.get("response_token_ids")]

class Older:
    def __init__(self, bonus=0):
        self.bonus = bonus
    def __call__(self, completions, **kwargs):
        return [self.bonus + len(c) for c in completions]
    def method(self, completions):
        return [self.bonus] * len(completions)

class Judge(AsyncORM):
    async def __call__(self, completions, messages, **kwargs):
        return [len("".join(m["content"] for m in turns)) for turns in messages]

class Scheduled(ORM):
    def __call__(self, completions, **kwargs):
        try:
            return [kwargs.get("trainer_state").max_steps] * len(completions)
        except Exception:
            return [0] * len(completions)

class Ended(ORM):
    def __call__(self, completions, **kwargs):
        try:
            return [own == "stop" for own in kwargs.get("finish_reason")]
        except Exception:
            return [0] * len(completions)

class Plugin(DefaultRMPlugin): ...

orms["my_judge"] = Judge
rm_plugins["mine"] = Plugin
"""
ROW = RewardRequest(0, "abc", ["7", "88"], [[0], [0] * 4], {"answer": "7"})


def test_ms_swifts_classes(tmp_path):
    names = [f"plugin.py:{n}" for n in ("Exact", "Length", "Older", "my_judge", "Older.method")]
    names += ["plugin.py:Scheduled"]
    kwargs = {"Length": {"longest": 12}, "bonus": 10}
    scores, conventions = score(tmp_path, {"plugin.py": SWIFT}, names, ROW, kwargs=kwargs)
    assert scores.parts == {
        "Exact": [[1, 0]],
        "Length": [[0.25, 1]],
        "Older": [[11, 12]],
        "my_judge": [[4, 5]],
        "method": [[10, 10]],
        "Scheduled": [[1, 1]],
    }
    assert conventions == ["ms_swift"] * 4 + ["native", "ms_swift"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("Length", "option longest.*reward.kwargs.Length"), ("Ended", "needs finish_reason")],
)
def test_what_an_ms_swift_class_lacks_is_named(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        score(tmp_path, {"plugin.py": SWIFT}, [f"plugin.py:{name}"], ROW)


VLM_R1 = {
    "r1/__init__.py": "",
    "r1/base.py": "class Base: ...",
    "r1/modules/__init__.py": "",
    "r1/modules/qwen.py": """
import json, re
from r1.base import Base

class Module(Base):
    @staticmethod
    def box(completions, solution, **kwargs):
        assert kwargs["problem"][0] == "Find it." and kwargs["accu_reward_method"][0] == "default"
        wanted = json.loads(re.fullmatch("<answer> (.*) </answer>", solution[0])[1])
        return [json.loads(c[0]["content"]) == wanted for c in completions]

    @classmethod
    def height(cls, completions, **kwargs):
        texts = [c[0]["content"] for c in completions]
        return [int(grid[1] * 14) for grid, _ in zip(kwargs.get("image_grid_thw"), texts)]
""",
}


def test_vlm_r1s_methods_get_a_list_answer_as_tagged_text(tmp_path):
    columns = {"answer": [1, 2.5, 3, 4], "conversations": []}
    columns |= {"image_sizes": [(9, 9)], "model_image_sizes": [(28, 96)]}
    prompt = [{"role": "user", "content": "<image>Find it."}]
    group = RewardRequest(0, prompt, ["[1, 2.5, 3, 4]", "[1]"], [[0], [0]], columns)
    names = [f"r1/modules/qwen.py:Module.{name}" for name in ("box", "height")]
    scores, conventions = score(tmp_path, VLM_R1, names, group)
    assert scores.parts == {"box": [[1, 0]], "height": [[96, 96]]}
    assert conventions == ["trl_chat"] * 2
