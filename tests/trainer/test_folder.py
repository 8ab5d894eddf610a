import datetime
import json
import math

import numpy as np
import pytest

from rlvlm.trainer.storage.folder import replace_lines, write_lines


@pytest.mark.parametrize("write", [write_lines, replace_lines])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.arange(3, dtype=np.int32), [0, 1, 2]),
        ('é "\n\x00', 'é "\n\x00'),
        ("half a pair: \ud83d", "half a pair: \ud83d"),
        (2**70, 2**70),
        (1e-7, 1e-7),
        (np.float64(0.1), 0.1),
        (math.nan, None),
        ({1: [math.inf, True]}, {"1": [None, True]}),
        (datetime.datetime(2024, 1, 2), "2024-01-02 00:00:00"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_value_gives_one_line_of_strict_json(tmp_path, write, value, expected):
    write(tmp_path / "lines.jsonl", [{"row": 0, "answer": value}])
    (line,) = (tmp_path / "lines.jsonl").read_bytes().splitlines()
    assert json.loads(line.decode(), parse_constant=pytest.fail) == {"row": 0, "answer": expected}
