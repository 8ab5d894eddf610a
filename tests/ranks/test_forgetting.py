"""Episodes with windows and contexts on two ranks and on vLLM, against a sequence for each call."""

import pytest
import ray
import torch

import rlvlm
from rlvlm.workers.rollout import client as rollout_client
from rlvlm.workers.training import client as training_client
from rlvlm.workers.training.megatron.families import FAMILIES as MEGATRONS
from tests.conftest import extra
from tests.families import FAMILIES
from tests.oracle import gradients, relative_error
from tests.ranks.test_episodes import count_patches
from tests.rows import picture
from tests.runs import rollouts
from tests.screens import (
    FOLDING,
    SLIDING,
    CallOracle,
    assert_one_step_equals_the_oracle,
    contexts_of,
    images_seen,
    screen_rows,
    screens_session,
)
from tests.sessions import recorded_by, tiny_session

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank", "pooled")]
#: Less than any one episode's tree.
CUT = "actor.micro_batch_tokens=260"
SPLIT = ["actor.context_parallel=2", "actor.micro_batch_tokens=130"]
TP, PP = (["actor=megatron", f"actor.{kind}_parallel=2"] for kind in ("tensor", "pipeline"))


@pytest.fixture(autouse=True)
def recording(monkeypatch):
    engines = training_client.ENGINES
    monkeypatch.setitem(engines, "fsdp", "tests.engines:RecordingFsdp")
    monkeypatch.setitem(engines, "megatron", "tests.megatron_engine:RecordingMegatron")


@pytest.fixture
def check(tiny, pool, tmp_path):
    def checked(family, window, *overrides, ranks=2):
        has_images = "image" in FAMILIES[family]
        run = [*screens_session(tiny(family), tmp_path, window, has_images), CUT, *overrides]
        run += [f"actor.workers={ranks}", "actor.gradient_checkpointing=true", "algorithm=gigpo"]
        with rlvlm.Session([*run, "algorithm.kl_coef=0"]) as session:
            return assert_one_step_equals_the_oracle(
                session, tiny(family), window, lambda: recorded_by(pool("actor", ranks)), has_images
            )

    return checked


@pytest.mark.parametrize("window", [SLIDING, FOLDING], ids=["sliding", "folding"])
@pytest.mark.parametrize("family", [*map(extra, FAMILIES)])
def test_every_family_on_two_ranks(check, family, window):
    if window == SLIDING or FAMILIES[family]:  # A window changes nothing without images.
        check(family, window)


@pytest.mark.parametrize(
    "family",
    [
        "qwen4_exp",
        *map(extra, ("qwen3_5_moe_uneven", "qwen3_vl", "gemma3", "gemma4_small", "internvl")),
    ],
)
def test_with_split_sequences_and_replayed_routes(check, family):
    replay = ["actor.replay_routing=true"] if "moe" in family or "qwen4" in family else []
    metrics, _ = check(family, SLIDING, *SPLIT, *replay)
    assert metrics.get("actor/routing_differs") == (0 if replay else None)


def test_demonstrations_with_a_window_on_two_ranks(tiny, pool, tmp_path):
    model, images = tiny("qwen3_vl"), [picture(seed) for seed in range(5)]
    turn = [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": "a"}]
    run = [*tiny_session(model, tmp_path), "env.keep_images=2", "rollout.max_tokens=900"]
    with rlvlm.Session([*run, "algorithm=sft", "actor.workers=2", CUT]) as session:
        groups = session.demonstrate([{"messages": turn * 5, "images": images}])
        session.log(session.update(groups, lr=0))
        (line,), found = rollouts(session.folder, session.step), recorded_by(pool("actor", 2))
    assert [call["images"] for call in line["calls"]] == [[0], [0, 1], [1, 2], [2, 3], [3, 4]]
    oracle = CallOracle(model)
    oracle.banned = []
    pairs = zip(contexts_of(line), line["calls"], strict=True)
    each = [oracle.call_log_probs(*ids, [images[n] for n in call["images"]]) for ids, call in pairs]
    (-torch.cat(each).mean()).backward()
    expected = gradients(oracle.model)
    assert relative_error({name: found[name] for name in expected}, expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "window", "layout"),
    [
        ("qwen3_vl", FOLDING, PP),
        *(extra(family, SLIDING, TP) for family in MEGATRONS),
        extra("qwen3_5_moe", FOLDING, [*PP, "actor.replay_routing=true"]),
        extra("qwen3_vl", SLIDING, [*TP, "actor.share_prefix=false"]),
    ],
)
def test_megatron(check, family, window, layout):
    check(family, window, *layout)


@pytest.mark.parametrize(
    ("family", "window", "overrides"),
    [
        ("qwen3_vl", SLIDING, []),
        extra("qwen3_vl_moe", FOLDING, ["actor.replay_routing=true"]),
        extra("idefics3", SLIDING, []),
    ],
)
def test_vllm_agrees_and_encodes_each_screenshot_once(
    tiny, pool, tmp_path, monkeypatch, family, window, overrides
):
    monkeypatch.setitem(rollout_client.ENGINES, "vllm", "tests.vllm_engine:in_turn")
    run = [*screens_session(tiny(family), tmp_path, window), "rollout=vllm", *overrides]
    # vLLM's own cache would now hold far fewer images than the episodes' windows.
    run += ["rollout.engine_kwargs={max_num_batched_tokens: 32, max_num_seqs: 8}"]
    (worker,) = pool("rollout", 1)
    with rlvlm.Session([*run, "rollout.engine_kwargs.limit_mm_per_prompt={image: 4}"]) as session:
        if counts := family == "qwen3_vl":
            ray.get(worker.__ray_call__.remote(count_patches))
        _, lines = assert_one_step_equals_the_oracle(
            session, tiny(family), window, lambda: recorded_by(pool("actor", 1))
        )
        if counts:
            seen = worker.__ray_call__.remote(
                lambda w: w.engine.llm.apply_model(lambda m: m.patches)
            )
            rows = screen_rows()
            turns = (
                turn for line in lines for turn in images_seen(rows[line["row"]], line, window)
            )
            sizes = {image.tobytes(): image.size for turn in turns for image in turn}.values()
            assert sum(ray.get(seen)[0]) == sum(width * height // 64 for width, height in sizes)
