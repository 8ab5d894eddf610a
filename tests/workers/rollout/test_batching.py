"""Requests that share the transformers engine's batch, against each alone on a plain cache."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlvlm.episode import Segment
from rlvlm.settings import Sampling
from rlvlm.workers.rollout.engine import EpisodeKey, Request
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from tests.conftest import extra
from tests.engines import prompt_groups, rollout_setup, to_the_end
from tests.families import FAMILIES
from tests.rows import mixed_rows, text_row

USUAL = ("qwen3_5_moe", "gemma2", "gemma4_small")


def rows_fed(engine):
    """A list that gets the number of sequences in each forward pass that decodes."""
    sizes = []

    def note(layer, args):
        if args[0].shape[1] == 1:
            sizes.append(len(args[0]))

    engine.model.get_decoder().layers[0].register_forward_pre_hook(note)
    return sizes


def text_request(engine, n, tokens, **others):
    (group,) = prompt_groups(engine.spec, [text_row()])
    return Request(
        group.prompt, Sampling(n, 1.0, max_tokens=tokens, ignore_eos=True), 0, 0, **others
    )


def two_steps(engine, requests):
    for request in requests:
        engine.submit(request)
    return engine.step() | engine.step()


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.ids == theirs.ids and ours.truncated == theirs.truncated
        log_probs = (own.segments[0].values["rollout_log_probs"] for own in (ours, theirs))
        torch.testing.assert_close(*log_probs, rtol=0, atol=2e-5)
        assert [r.experts.tolist() for r in ours.routes] == [
            r.experts.tolist() for r in theirs.routes
        ]


@pytest.mark.parametrize("family", [own if own in USUAL else extra(own) for own in FAMILIES])
def test_requests_that_join_and_leave_at_any_step_sample_as_they_do_alone(tiny, family):
    setup = replace(rollout_setup(tiny(family)), keeps_routes="moe" in family)
    engine, plain = TransformersEngine(setup), TransformersEngine(setup)
    plain._can_batch = False  # transformers' own cache and attention, one request at a time.
    engine.spec.end_ids = plain.spec.end_ids = list(range(20))
    samplings = [
        Sampling(4, 1.0, max_tokens=20),
        Sampling(2, 0.7, max_tokens=24, ignore_eos=True),  # Longer than a sliding window.
        Sampling(3, 2.0, max_tokens=12, stop=[*"abcdefgh"]),
        Sampling(1, 0.0, max_tokens=1),
    ]
    rows = [*mixed_rows(FAMILIES[family]), text_row() | {"prompt": "Long. " * 20}]
    groups = prompt_groups(engine.spec, rows)
    requests = [
        Request(groups[-index % len(groups)].prompt, sampling, index, 0, for_training=True)
        for index, sampling in enumerate([*samplings, samplings[0]], 1)
    ]
    doomed, sizes, found = text_request(engine, 2, 50), rows_fed(engine), {}
    engine.submit(doomed)
    for request in requests:
        found |= two_steps(engine, [request])
    engine.abort({doomed.id})
    found |= to_the_end(engine, [])
    expected = to_the_end(plain, requests)
    assert found.keys() == expected.keys()
    assert len({len(own.ids) for own in found[requests[0].id]}) > 1
    for key in expected:
        assert_same(found[key], expected[key])
    assert (max(sizes) > 4) == engine.spec.adapter.tested


@pytest.mark.parametrize(
    ("bound", "sizes"),
    [
        ("max_num_seqs=64", [13]),
        ("max_num_seqs=5", [4, 2, 6, 1]),  # The last would fit sooner, but overtakes none.
        ("kv_cache_memory_bytes=1", [2, 2, 2, 6, 1]),
    ],
)
def test_requests_join_in_order_within_the_bounds(tiny, bound, sizes):
    engine = TransformersEngine(rollout_setup(tiny("llama"), f"rollout.engine_kwargs.{bound}"))
    requests, fed = [text_request(engine, n, 2) for n in (2, 2, 2, 6, 1)], rows_fed(engine)
    assert list(to_the_end(engine, requests)) == [own.id for own in requests]
    assert fed == sizes


def test_the_room_for_completions_counts_towards_the_bound(tiny):
    bound = "rollout.engine_kwargs.kv_cache_memory_bytes=1000000"
    engine = TransformersEngine(rollout_setup(tiny("llama"), bound))
    fed = rows_fed(engine)
    two_steps(engine, [text_request(engine, 2, tokens) for tokens in (5, 10_000, 5)])
    assert fed == [4]


@pytest.mark.parametrize("family", ["qwen3_5", extra("gemma3")])
def test_turns_in_a_batch_go_on_from_their_caches(tiny, family):
    engine = TransformersEngine(rollout_setup(tiny(family)))
    turns = [text_request(engine, 1, 3 + 8 * own, episode=EpisodeKey(0, own)) for own in range(3)]
    turns = [replace(turn, seed=seed) for seed, turn in enumerate(turns)]
    seen = Segment(np.arange(30, 34))
    for _ in range(3):
        found = to_the_end(engine, turns)
        for turn in turns:
            alone = to_the_end(engine, [replace(turn, episode=None)])
            assert_same(found[turn.id], alone[turn.id])
            turn.earlier = [*turn.earlier, *found[turn.id][0].segments, seen]


def test_a_turn_has_the_version_under_which_its_cache_was_begun(tiny):
    engine = TransformersEngine(rollout_setup(tiny("llama")))
    early, late = (text_request(engine, 1, 4, episode=EpisodeKey(group, 0)) for group in range(2))
    two_steps(engine, [early])
    engine.hold({"weights"})
    engine.begin_sync(1)
    engine.hold({"weights", "cache"})
    for new in ([late], [early, late]):
        found = to_the_end(engine, new)
        assert [found[own.id][0].segments[0].version for own in (early, late)] == [0, 1]
        for own in (early, late):
            own.earlier = found[own.id][0].segments
    engine.begin_sync(2)  # It drops what is kept, so the next turn is computed afresh.
    assert to_the_end(engine, [early])[early.id][0].segments[0].version == 2
