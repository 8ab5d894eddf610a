"""Random trees, as the parents and the lengths of their nodes in depth-first order."""

from itertools import accumulate

from hypothesis import strategies as st

from rlvlm.tree import NO_PARENT


@st.composite
def forests(draw):
    """A node goes under any node on the path to the one before it. Only a leaf may be empty."""
    parents, path = [], []
    for number in range(draw(st.integers(1, 10))):
        path = path[: draw(st.integers(max(len(path) - 2, 0), len(path)))]
        parents.append(path[-1] if path else NO_PARENT)
        path.append(number)
    may_be_empty = [n not in parents and parent != NO_PARENT for n, parent in enumerate(parents)]
    return parents, [draw(st.integers(int(not empty), 9)) for empty in may_be_empty]


def flat(*groups):
    """Each is a prompt's length, and then its completions'."""
    parents = []
    for group in groups:
        parents += [NO_PARENT] + [len(parents)] * (len(group) - 1)
    return parents, [length for group in groups for length in group]


def paths(parents, lengths):
    """For each node, the tokens from the root to its end."""
    found, starts = [], accumulate(lengths, initial=0)
    for parent, start, length in zip(parents, starts, lengths, strict=False):
        found.append(
            (found[parent] if parent != NO_PARENT else []) + [*range(start, start + length)]
        )
    return found
