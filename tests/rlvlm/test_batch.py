import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack

from rlvlm.batch import (
    TOKEN_FIELDS,
    TokenField,
    by_episode,
    collate,
    cut,
    from_rows,
    merge_tokens,
    model_inputs,
    rows_of,
    set_tokens,
)
from rlvlm.episode import Episode, Group, Picture, Routes, Segment
from rlvlm.packing import Packing, schedule
from tests.engines import prompt_lengths, take

MEDIA_KEYS = ["pixel_values", "image_grid_thw", "pixel_values_videos", "second_per_grid_ts"]


def make_row(prompt, lengths, keys=(), axes=3, seed=0):
    """Its turns all differ, so each is a leaf."""
    rng = np.random.default_rng(seed)
    media = {key: torch.tensor(rng.random((1 + seed % 3, 2))) for key in keys}
    segment = Segment(rng.integers(1000, size=prompt), media=media)
    segment.positions = rng.integers(1000, size=(prompt, axes))
    segment.pictures = (Picture(-1 - seed, 0, prompt, range(prompt), 0, 1),) if keys else ()
    episodes = [
        Episode([Segment(np.full(length, number), sampled=True)], reward=rng.random())
        for number, length in enumerate(lengths)
    ]
    return rows_of(collate([Group(0, segment, "", {}, episodes=episodes)]))[0]


@st.composite
def row_lists(draw):
    n, axes = draw(st.integers(2, 5)), draw(st.sampled_from([1, 3, 4]))
    lengths = st.lists(st.integers(1, 6), min_size=n, max_size=n)
    shapes = st.tuples(st.integers(1, 5), lengths, st.sets(st.sampled_from(MEDIA_KEYS)))
    rows = draw(st.lists(shapes, min_size=1, max_size=6))
    return [make_row(*shape, axes=axes, seed=seed) for seed, shape in enumerate(rows)]


def assert_holds(batch, rows):
    assert batch.batch_size == (len(rows),)
    assert isinstance(batch.get("multi_modal_inputs"), NonTensorStack)
    for found, row in zip(rows_of(batch), rows, strict=True):
        assert found.pop("tree") == (row := dict(row)).pop("tree")
        torch.testing.assert_close(found, row, rtol=0, atol=0)


def pickled(batch):
    return pickle.loads(pickle.dumps(batch))


@given(row_lists(), st.data())
def test_rows_survive_collate_split_pickle_and_join(rows, data):
    order = data.draw(st.permutations(range(len(rows))))
    cuts = sorted(data.draw(st.sets(st.integers(0, len(rows)))) | {0, len(rows)})
    batch = pickled(from_rows(rows))
    assert_holds(batch, rows)
    parts = [pickled(take(batch, order[a:b])) for a, b in zip(cuts, cuts[1:], strict=False)]
    assert_holds(
        from_rows([row for part in parts for row in rows_of(part)]),
        [rows[index] for index in order],
    )


@pytest.mark.parametrize("keys", [[(), MEDIA_KEYS], [MEDIA_KEYS, ()], [(), ()]])
def test_text_and_image_rows_collate_in_any_order(keys):
    rows = [make_row(3, [1, 2], row_keys, seed=seed) for seed, row_keys in enumerate(keys)]
    assert_holds(from_rows(rows), rows)


@pytest.mark.parametrize("count", [1, 3])
def test_the_ragged_axis_stays_with_one_row_or_equal_lengths(count):
    rows = [make_row(4, [2, 2], axes=4, seed=seed) for seed in range(count)]
    positions = take(pickled(from_rows(rows)), [count - 1])["position_ids"]
    assert isinstance(positions.shape[1], torch.SymInt)
    assert torch.equal(positions.unbind()[0], rows[-1]["position_ids"])


def test_a_part_pickles_only_its_own_pixels_and_tokens():
    media = [{"multi_modal_inputs": {"pixels": torch.zeros(50_000)}} for _ in range(8)]
    batch = from_rows([make_row(2, [10_000] * 2) | own for own in media])
    (part,) = cut(batch, [(np.arange(8) == 3)[:, None].repeat(2, 1)])
    assert len(pickle.dumps(part)) < 1.1 * (50_000 * 4 + 20_000 * 10)


def group_of(*episodes):
    prompt = Segment(np.arange(3), positions=np.arange(3)[:, None])
    return Group(0, prompt, "", {}, episodes=[Episode(list(segments)) for segments in episodes])


def turn(*ids, **values):
    return Segment(np.array(ids), sampled=True, values={k: np.array(v) for k, v in values.items()})


def test_one_declaration_takes_a_field_from_the_segments_to_the_ranks(monkeypatch):
    first = [turn(1, 2, expert=[5, 6]), Segment(np.array([3])), turn(4, expert=[7])]
    group = group_of(first, [turn(9, expert=[8])])
    with pytest.raises(ValueError, match="expert is not declared"):
        collate([group])
    monkeypatch.setitem(TOKEN_FIELDS, "expert", TokenField(torch.int16, model_input=True))
    batch = collate([group])
    assert batch["loss_mask"].values().tolist() == [True, True, False, True, True]
    parts = [*cut(model_inputs(batch), np.array([[[True, False]], [[False, True]]]))]
    assert [from_rows(part)["expert"].values().tolist() for part in parts] == [[5, 6, 0, 7], [8]]
    assert "loss_mask" not in parts[0][0]


def routes(start, *experts):
    return Routes(start, np.array(experts, np.int16)[:, None, None].repeat(2, 1))


def test_routes_go_to_the_tokens_that_were_fed_and_are_cut_with_them():
    seen = Segment(np.array([3]))
    group = group_of([], [turn(1, 2), seen, turn(4, 5)], [turn(9), seen], [turn(7, 8)])
    assert "routes" not in collate([group])
    group.episodes[1].routes = [routes(0, 10, 11, 12, 1), routes(4, 2, 3, 4)]
    group.episodes[2].routes = [routes(0, 20, 21, 22)]  # It failed before its second turn.
    with pytest.raises(ValueError, match="only some have their routes"):
        collate([group])
    group.episodes[3].routes = [routes(3, 7)]
    masks = np.array([[[1, 0, 0]], [[0, 1, 1]]], bool)
    parts = [from_rows(part) for part in cut(model_inputs(collate([group])), masks)]
    found = [part["routes"].values()[:, 1, 0].tolist() for part in parts]
    assert found == [[10, 11, 12, 1, 2, 3, 4, -1], [10, 11, 12, -1, 7, -1]]


def test_nothing_is_dropped_from_a_batch_in_silence():
    batch = collate([group_of([turn(1, 2)])])
    with pytest.raises(ValueError, match=r"has the shape \(3,\), and should have \(2,\)"):
        set_tokens(batch, "advantages", torch.ones(3))
    batch["stray"] = torch.ones(1)
    with pytest.raises(ValueError, match="stray is not declared"):
        cut(batch, [np.ones((1, 1), bool)])
    with pytest.raises(ValueError, match="only some have expert"):
        collate([group_of([turn(1)]), group_of([turn(2, expert=np.array([3]))])])


def test_rows_with_different_fields_are_refused():
    with pytest.raises(ValueError, match="different fields"):
        from_rows([make_row(1, [1, 1]), make_row(1, [1, 1]) | {"extra": 1}])


@given(row_lists(), st.integers(1, 7), st.integers(1, 200), st.booleans())
def test_ranks_get_every_completion_once_and_none_is_idle_needlessly(rows, ranks, budget, shared):
    batch = from_rows(rows)
    shares = [turns > 0 for turns in schedule(batch, ranks, Packing(budget, shared))]
    assert (np.sum(shares, 0) == 1).all()
    busy = [share for share in shares if share.any()]
    assert len(busy) == min(ranks, batch["completion_lengths"].numel())
    parts = [
        (s, from_rows(pickled(next(cut(batch, [s]))))["completion_ids"].values()) for s in busy
    ]
    merged = merge_tokens(batch, [(share, ids.float()) for share, ids in parts])
    assert torch.equal(merged.long(), batch["completion_ids"].values())


@given(row_lists(), st.integers(1, 60), st.booleans())
def test_micro_batches_hold_every_completion_once_within_the_budget(rows, budget, shared):
    batch = from_rows(rows)
    shares = schedule(batch, 2, Packing(budget, shared, pair_cost=0.1))
    masks = [own == turn for own in shares for turn in range(1, own.max() + 1)]
    assert (np.sum(masks, 0) == 1).all()
    for mask in masks:
        micro = from_rows(next(cut(batch, [mask])))
        prompts = prompt_lengths(micro)
        groups = zip(prompts, by_episode(micro), strict=True)
        sequences = [prompt + len(ids) for prompt, group in groups for ids in group if len(ids)]
        packed = sum(prompts) + int(micro["completion_lengths"].sum())
        tokens = packed if shared else len(sequences) * max(sequences)
        assert tokens <= budget or len(sequences) == 1


def test_ranks_seldom_wait_for_each_other_within_a_micro_batch():
    """128 groups of 8 on 8 ranks, with long-tailed completions and prompts that are images."""
    rng, packing = np.random.default_rng(0), Packing(16384, True, 1 / 12288, 0.8)
    prompts = rng.integers(300, 1200, 128)
    lengths = rng.lognormal(rng.normal(7, 0.5, (128, 1)), 0.5, (128, 8)).clip(8, 4096).astype(int)
    rows = enumerate(zip(prompts, lengths, strict=True))
    batch = from_rows([make_row(*shape, keys=["pixel_values"], seed=n) for n, shape in rows])

    def cost(mask):
        own, prompt = lengths * mask, prompts * mask.any(1)
        pairs = (prompt**2 / 2).sum() + (own * (prompt[:, None] + own / 2)).sum()
        return 1.8 * prompt.sum() + own.sum() + pairs / 12288

    shares = schedule(batch, 8, packing)
    costs = np.array([[cost(own == k + 1) for k in range(np.max(shares))] for own in shares])
    assert 1 - costs.mean(0).sum() / costs.max(0).sum() < 0.03
