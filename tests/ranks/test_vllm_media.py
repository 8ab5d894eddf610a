"""vLLM makes room for the largest media that a run can bring, and keeps an episode's own ids."""

from dataclasses import replace

import numpy as np
import pytest
import ray

from rlvlm.chat.conversation import ToolResult
from rlvlm.chat.observations import ObservationEncoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.episode import Segment
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Sampling
from rlvlm.settings.data import DataSettings
from rlvlm.workers.rollout import client as rollout_group
from rlvlm.workers.rollout.engine import Request
from tests.conftest import extra
from tests.engines import prompt_groups, rollout_setup, training_setup
from tests.rows import image_row, picture
from tests.runs import actor_role, rollout_role, sampled_by, start_groups

pytestmark = pytest.mark.slow
SAMPLING = Sampling(n=1, temperature=1.0, max_tokens=2, ignore_eos=True)


@pytest.fixture
def start(tiny, pool, monkeypatch):
    monkeypatch.setitem(rollout_group.ENGINES, "vllm", "tests.vllm_engine:in_turn")

    def started(family, media, *overrides, longest=512):
        setup = replace(rollout_setup(tiny(family), *overrides, media=media), longest=longest)
        table = rollout_role(setup, "vllm"), actor_role(training_setup(tiny(family), *overrides))
        return start_groups(pool, *table)[0], ModelSpec(setup.model)

    return started


def long_video(frames, size):
    return {"prompt": "What happens?", "videos": [[picture(0, size)] * frames]}


@pytest.mark.extra
def test_memory_is_sized_on_a_whole_video_of_capped_frames(start):
    """As in `recipe=long_video`: a frame has at most 4 tokens here, and a video 64."""
    options = "model.processor={max_pixels:1024,size:{shortest_edge:256,longest_edge:32768}}"
    rollout, spec = start("qwen3_vl", {"video": 1}, options)
    (group,) = prompt_groups(spec, [long_video(32, (64, 64))])
    assert np.isin(group.prompt.ids, spec.media_ids).sum() == 64
    sized_on = rollout.workers[0].__ray_call__.remote(
        lambda w: w.engine.tokens_of_the_sizing_video()
    )
    assert ray.get(sized_on) == 64


@pytest.mark.parametrize(
    ("family", "option", "row"),
    [
        extra("qwen2_5_vl", "max_pixels=73984", long_video(32, (272, 272))),
        extra("qwen2_vl", "do_resize=false", image_row(size=(1088, 1088))),
    ],
)
def test_media_past_what_vllm_expects_is_taken(start, family, option, row):
    media = {kind: len(row.get(f"{kind}s", [])) for kind in ("image", "video")}
    rollout, spec = start(family, media, f"model.processor.{option}", longest=5000)
    groups = prompt_groups(spec, [row])
    assert np.isin(groups[0].prompt.ids, spec.media_ids).sum() == 4624  # vLLM's own limit is 4,096.
    assert sampled_by(rollout, groups, SAMPLING)["completion_lengths"].tolist() == [[2]]


@pytest.mark.extra
def test_turns_that_gemma_3s_processor_would_rewrite_are_kept(start):
    rollout, spec = start("gemma3", {"image": 2})
    (group,) = prompt_groups(spec, [image_row()])
    row = open_rows([image_row()], DataSettings(), "data.train")[0]
    encoder = ObservationEncoder(PromptEncoder(spec, DataSettings()))
    for tokens in (["\n", "\n\n"], ["<start_of_image>"]):
        ids = spec.tokenizer.convert_tokens_to_ids([*tokens, "<|im_end|>"])
        seen = encoder.encode_results(row, [ToolResult([picture(5)])], ids[-1], 999).segment
        earlier = [Segment(np.array(ids), sampled=True), seen]
        (turn,) = rollout.sample(Request(group.prompt, SAMPLING, 0, 0, earlier))
        assert not turn.env_failure and len(turn.ids) == 2
