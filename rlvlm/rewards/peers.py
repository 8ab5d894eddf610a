"""What ms-swift and VLM-R1 give their reward functions beside the row's own columns."""

from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NoReturn

from rlvlm.rewards.extras import PICTURES

if TYPE_CHECKING:
    from rlvlm.rewards.conventions import RewardRequest

# ms-swift 4.6.0's defaults. The lengths that it takes from its other settings have none here.
_MS_SWIFT_DEFAULTS = {
    "cosine_min_len_value_wrong": -0.5,
    "cosine_max_len_value_wrong": 0.0,
    "cosine_min_len_value_correct": 1.0,
    "cosine_max_len_value_correct": 0.5,
    "repetition_n_grams": 3,
    "repetition_max_penalty": -1.0,
}
_MS_SWIFT_ONLY = (
    *("images", "videos", "finish_reason", "is_truncated"),
    *("request_id", "rollout_infos", "trajectory_inputs"),
)
_QWEN_PATCH = 14


class NotGiven(BaseException):
    """No Exception, so that a function's own `except Exception` can't turn it into a 0."""


class _Absent:
    """Stands for a value that rlvlm doesn't have, and fails only if it is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any) -> NoReturn:
        how = (
            " unless a parameter has that name"
            if self._name in PICTURES
            else " to reward functions"
        )
        raise NotGiven(f"it needs {self._name}, which rlvlm doesn't give{how}")

    __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __fspath__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


class Arguments:
    """The `args` from which an ms-swift class reads its options."""

    def __init__(self, options: dict[str, Any]) -> None:
        vars(self).update(_MS_SWIFT_DEFAULTS | options)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"it needs the option {name}")


def is_orm(function: Any) -> bool:
    """Whether this is one of ms-swift's reward classes, or an instance of one."""
    kind = function if isinstance(function, type) else type(function)
    return any(base.__name__ in ("ORM", "AsyncORM") for base in kind.__mro__)


def ms_swift_columns(
    named: dict[str, Any], prompt: list[dict], group: "RewardRequest"
) -> dict[str, Any]:
    ids, replies = named["completion_ids"], group.replies()
    added = {"response_token_ids": ids, "prompt_id": [str(group.row)] * len(ids)}
    if "answer" in named:
        added["solution"] = named["answer"]
    return added | named | {"messages": [[*prompt, *reply] for reply in replies]}


def ms_swift_gaps(named: dict[str, Any]) -> dict[str, Any]:
    return {name: [_Absent(name)] * len(named["completions"]) for name in _MS_SWIFT_ONLY}


def vlm_r1_columns(function: Callable[..., Any], group: "RewardRequest") -> dict[str, Any]:
    """Those that VLM-R1 derives from its `conversations` rows, for such a row or a method."""
    columns = group.columns
    is_method = "." in getattr(function, "__qualname__", "").rpartition("<locals>.")[2]
    if not is_method and columns.get("conversations") is None:
        return {}
    added: dict[str, Any] = {"accu_reward_method": "default"}
    if (answer := columns.get("answer")) is not None:
        text = str(answer).replace("<answer>", "").replace("</answer>", "").strip()
        added["solution"] = f"<answer> {text} </answer>"
    question = group.prompt if isinstance(group.prompt, str) else group.prompt[-1]["content"]
    if isinstance(question, str):
        added["problem"] = question.replace("<image>", "")
    if columns.get("image_sizes"):
        added["image_path"] = list(group.image_paths) or _Absent("image_path")
        added["image_grid_thw"] = _Absent("image_grid_thw")
    if sizes := columns.get("model_image_sizes"):
        # Its functions multiply the grid by 14, whatever the size of the model's patches.
        grid = (Fraction(side, _QWEN_PATCH) for side in reversed(sizes[0]))
        added["image_grid_thw"] = [1, *(n if n.denominator > 1 else int(n) for n in grid)]
    return added
