"""What an environment's `reset`, or an agent, gets of its row."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image

from rlvlm.data.rows import Row
from rlvlm.plugins.signatures import takes_any

#: The seeds that groups give `reset`. Lower ones are left to rows, so that training never meets a
#: validation row's. Simulators written in C take none higher.
GROUP_SEEDS = range(10**6, 2**31)


def row_arguments(
    parameters: Mapping[str, inspect.Parameter],
    row: Row,
    group_seed: int,
    images: Callable[[], list[Image.Image]],
) -> dict[str, Any]:
    """Those that the function names. `images` loads the row's."""

    def wanted(key: str) -> bool:
        return key in parameters or takes_any(parameters)

    given = row.columns | {"prompt": row.prompt}
    if "seed" in parameters:
        given["seed"] = problem_seed(given.get("seed"), group_seed)
    if row.images and (wanted("images") or wanted("image")):
        given |= {"images": images(), "image": images()[0]}
    return {key: value for key, value in given.items() if wanted(key)}


def problem_seed(column: Any, group_seed: int) -> Any:
    """The row's seed, or else the group's, so that a group's episodes get the same problem."""
    if column is None or column == "" or (isinstance(column, float) and math.isnan(column)):
        return GROUP_SEEDS[group_seed % len(GROUP_SEEDS)]
    # A table may hold 7 as "7" or 7.0, and Gymnasium takes only an int.
    return int(digits) if (digits := str(column).removesuffix(".0")).isdecimal() else column
