"""A group's tree and its cuts, against the plain list of its calls."""

from itertools import accumulate, combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlvlm.batch import collate, column, cut, from_rows, merge_tokens, rows_of
from rlvlm.episode import Episode, Group, Picture, Segment
from rlvlm.packing import Packing, schedule, splits_an_episode, tokens_fed

PLACEHOLDER = 9


def supplied(text, image=None):
    """An image is two placeholders after the text, which take one position between them."""
    ids, positions, pictures = [*text], [*range(len(text))], ()
    if image is not None:
        pictures = (Picture(-1 - image, len(ids), len(ids) + 2, range(2), 0, 1),)
        ids, positions = (
            [*ids, PLACEHOLDER, PLACEHOLDER, 0],
            [*positions, *[len(ids)] * 2, len(ids) + 1],
        )
    segment = Segment(np.array(ids), media={"image": image}, pictures=pictures)
    segment.positions = np.array(positions)[:, None]
    return segment


TEXTS = st.lists(st.integers(0, 1), min_size=1, max_size=3)
SUPPLIED = st.builds(supplied, TEXTS, st.sampled_from([None, 0, 1]))
TURNS = st.builds(lambda ids: Segment(np.array(ids), sampled=True), TEXTS)


@st.composite
def episodes(draw):
    episode = Episode([draw(TURNS)], prompt=draw(st.none() | SUPPLIED))
    for _ in range(draw(st.integers(0, 3))):
        episode.segments.append(draw(SUPPLIED))
        if draw(st.booleans()):
            kept = [segment for segment in episode.segments if draw(st.booleans())]
            episode.contexts[len(episode.segments)] = [draw(SUPPLIED), *kept]
        episode.segments.append(draw(TURNS))
    return episode


GROUPS = st.builds(
    lambda prompt, made: Group(0, prompt, "", {}, episodes=made),
    SUPPLIED,
    st.lists(episodes(), min_size=1, max_size=3),
)


def plain(segments):
    """Each token's id, its image if it starts one, and its position."""
    tokens, offset = [], 0
    for segment in segments:
        positions = np.arange(len(segment.ids)) if segment.sampled else segment.positions[:, 0]
        images = {picture.start: segment.media["image"] for picture in segment.pictures}
        tokens += [(i, images.get(n), offset + positions[n]) for n, i in enumerate(segment.ids)]
        offset += positions.max() + 1
    return tokens


def calls_in(row):
    """By episode and first token: each turn's path, in the same form."""
    tree, found = row["tree"], {}
    by_node = np.split(np.asarray(row["input_ids"]), [*accumulate(n.length for n in tree.nodes)])
    for leaf in tree.leaves:
        tokens, starts = [], dict(leaf.turns)
        for number in tree.path(leaf):
            node = tree.nodes[number]
            images = {
                p.start: row["multi_modal_inputs"][node.segment]["image"] for p in node.pictures
            }
            for place, token in enumerate(by_node[number], node.start):
                own = (
                    place if node.positions is None else row["position_ids"][node.positions + place]
                )
                tokens.append(
                    (token, images.get(place), node.base_position + int(np.ravel(own)[0]))
                )
            if number in starts:
                found[leaf.episode, starts[number]] = [*tokens]
    return found


def plain_calls(group):
    found = {}
    for number, episode in enumerate(group.episodes):
        context, start = [episode.prompt or group.prompt], 0
        for place, segment in enumerate(episode.segments):
            context = [*episode.contexts.get(place, context), segment]
            if segment.sampled:
                found[number, start] = plain(context)
            start += len(segment.ids)
    return found


@given(GROUPS, st.integers(1, 40), st.integers(1, 3))
def test_every_call_is_one_path_of_one_micro_batch(group, budget, ranks):
    batch, found, parts = collate([group]), [], []
    assert calls_in(rows_of(batch)[0]) == plain_calls(group)
    for numbers in schedule(batch, ranks, Packing(budget)):
        for mask in (numbers == number for number in range(1, numbers.max() + 1)):
            (row,) = rows = next(cut(batch, [mask]))
            assert len(row["input_ids"]) <= budget or mask.sum() == 1
            found += calls_in(row).items()
            parts.append((mask, from_rows(rows)["sampled"].values().float()))
    assert sorted(found, key=lambda pair: pair[0]) == sorted(plain_calls(group).items())
    assert merge_tokens(batch, parts).tolist() == batch["sampled"].values().tolist()


@given(st.lists(SUPPLIED, min_size=1, max_size=5))
def test_prompts_share_exactly_as_far_as_their_ids_and_pixels_agree(prompts):
    turns = (Segment(np.array([5 + number]), sampled=True) for number in range(len(prompts)))
    made = [Episode([turn], prompt=prompt) for turn, prompt in zip(turns, prompts, strict=True)]
    batch = collate([Group(0, prompts[0], "", {}, episodes=made)])
    sequences = [plain([prompt]) for prompt in prompts]
    starts = {tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))}
    assert tokens_fed(batch, True) == len(starts)


@given(GROUPS, st.integers(5, 30))
def test_no_other_cut_between_neighbouring_leaves_repeats_less(group, budget):
    batch = collate([group])
    (tree,), (numbers,) = column(batch, "tree"), schedule(batch, 1, Packing(budget))

    def size(leaves):
        return sum(node.length for node in tree.only(leaves)[0].nodes)

    count, totals = len(tree.leaves), []
    for cuts in (c for n in range(count) for c in combinations(range(1, count), n)):
        pieces = [tree.leaves[start:end] for start, end in pairwise([0, *cuts, count])]
        if all(len(piece) == 1 or size(piece) <= budget for piece in pieces):
            totals.append(sum(map(size, pieces)))
    micros = [np.flatnonzero(numbers[0] == number) for number in range(1, numbers.max() + 1)]
    assert sum(size([tree.leaves[leaf] for leaf in micro]) for micro in micros) <= min(totals)


def test_equal_rewards_in_different_turns_tell_turns_apart():
    def group(*lengths_and_rewards):
        turn = Segment(np.array([1]), sampled=True)
        made = [Episode([turn] * turns, reward=reward) for turns, reward in lengths_and_rewards]
        return Group(0, supplied([1]), "", {}, episodes=made)

    assert group((1, 1), (2, 1)).has_informative_turns
    assert not group((1, 0), (2, 0), (3, None)).has_informative_turns


def sliding(first_image, turns):
    """A window of two images."""
    episode, shown = Episode([]), [supplied([1])]
    for turn in range(turns):
        if turn:
            episode.segments.append(supplied([1], first_image + turn))
            shown.append(episode.segments[-1])
        if turn > 2:
            shown[2 * turn - 4] = supplied([1, 1])
            episode.contexts[len(episode.segments)] = [*shown]
        episode.segments.append(Segment(np.array([first_image]), sampled=True))
        shown.append(episode.segments[-1])
    return episode


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_long_episode_stays_on_one_rank_in_order_if_ranks_have_enough_work(ranks):
    made = [sliding(100 * number, 12) for number in range(1, 5)]
    batch = collate([Group(0, supplied([1]), "", {}, episodes=made)])
    schedules = schedule(batch, ranks, Packing(50))
    owners = np.array([leaf.episode for leaf in column(batch, "tree")[0].leaves])
    assert splits_an_episode(batch, schedules)
    for (numbers,) in schedules:
        assert len(set(owners[numbers > 0])) == 4 // ranks
        assert (np.diff(numbers[numbers > 0]) >= 0).all()
