import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack

from rlvlm.batch import collate, completions, join, keep_completions, merge_tokens, rows_of, take
from rlvlm.packing import micro_batches, rank_shares

MEDIA_KEYS = ["pixel_values", "image_grid_thw", "pixel_values_videos", "second_per_grid_ts"]


def make_row(prompt, lengths, keys=(), axes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def ids(*shape):
        return torch.randint(1000, shape, generator=generator)

    return {
        "row": torch.tensor(seed),
        "prompt_ids": ids(prompt),
        "position_ids": ids(prompt, axes),
        "multi_modal_inputs": {key: ids(1 + seed % 3, 2).float() for key in keys},
        "completion_ids": ids(sum(lengths)),
        "loss_mask": ids(sum(lengths)) > 500,
        "completion_lengths": torch.tensor(lengths),
        "rewards": ids(len(lengths)).double(),
    }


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
    torch.testing.assert_close(rows_of(batch), rows, rtol=0, atol=0)


def pickled(batch):
    return pickle.loads(pickle.dumps(batch))


@given(row_lists(), st.data())
def test_rows_survive_collate_split_pickle_and_join(rows, data):
    order = data.draw(st.permutations(range(len(rows))))
    cuts = sorted(data.draw(st.sets(st.integers(0, len(rows)))) | {0, len(rows)})
    batch = pickled(collate(rows))
    assert_holds(batch, rows)
    parts = [pickled(take(batch, order[a:b])) for a, b in zip(cuts, cuts[1:], strict=False)]
    assert_holds(join(parts), [rows[index] for index in order])


@pytest.mark.parametrize("keys", [[(), MEDIA_KEYS], [MEDIA_KEYS, ()], [(), ()]])
def test_text_and_image_rows_collate_in_any_order(keys):
    rows = [make_row(3, [1, 2], row_keys, seed=seed) for seed, row_keys in enumerate(keys)]
    assert_holds(collate(rows), rows)


@pytest.mark.parametrize("count", [1, 3])
def test_the_ragged_axis_stays_with_one_row_or_equal_lengths(count):
    rows = [make_row(4, [2, 2], axes=4, seed=seed) for seed in range(count)]
    positions = take(pickled(collate(rows)), [count - 1])["position_ids"]
    assert isinstance(positions.shape[1], torch.SymInt)
    assert torch.equal(positions.unbind()[0], rows[-1]["position_ids"])


def test_a_part_pickles_only_its_own_pixels():
    pixels = torch.zeros(8, 50_000)
    rows = [make_row(2, [1, 1]) | {"multi_modal_inputs": {"pixels": view}} for view in pixels]
    assert len(pickle.dumps(take(collate(rows), [3]))) < 1.1 * pixels[3].nbytes


def test_rows_with_different_fields_are_refused():
    with pytest.raises(ValueError, match="different fields"):
        collate([make_row(1, [1, 1]), make_row(1, [1, 1]) | {"extra": 1}])


@given(row_lists(), st.integers(1, 7))
def test_ranks_get_every_completion_once_and_none_is_idle_needlessly(rows, ranks):
    batch = collate(rows)
    shares = rank_shares(batch, ranks)
    assert (torch.stack(shares).sum(0) == 1).all()
    busy = [share for share in shares if share.any()]
    assert len(busy) == min(ranks, batch["completion_lengths"].numel())
    parts = [(s, pickled(keep_completions(batch, s))["completion_ids"].values()) for s in busy]
    merged = merge_tokens(batch, [(share, ids.float()) for share, ids in parts])
    assert torch.equal(merged.long(), batch["completion_ids"].values())


@given(row_lists(), st.integers(1, 60), st.booleans())
def test_micro_batches_hold_every_completion_once_within_the_budget(rows, budget, shared):
    batch = collate(rows)
    masks = micro_batches(batch, budget, shared)
    assert (torch.stack(masks).sum(0) == 1).all()
    for mask in masks:
        micro = keep_completions(batch, mask)
        prompts = [len(row["prompt_ids"]) for row in rows_of(micro)]
        groups = zip(prompts, completions(micro), strict=True)
        sequences = [prompt + len(ids) for prompt, group in groups for ids in group if len(ids)]
        packed = sum(prompts) + int(micro["completion_lengths"].sum())
        tokens = packed if shared else len(sequences) * max(sequences)
        assert tokens <= budget or len(sequences) == 1
