"""Makes up a group whose episodes reach their limits, and cuts it into micro-batches."""

from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDict

from rlvlm.batch import column, cut, from_rows
from rlvlm.episode import Episode, Group, Segment
from rlvlm.models.forward.made_up import as_another, random_prompt, random_turn, ready_to_update
from rlvlm.models.spec import ModelSpec
from rlvlm.packing import Packing, schedule, tokens_fed
from rlvlm.settings.env import EnvSettings

#: What is left of an observation whose image was dropped: the template's ids, and a few words.
DROPPED_TOKENS = 16


@dataclass(frozen=True)
class Play:
    """An episode in which each turn has `turn` tokens, and each observation is an image."""

    env: EnvSettings
    turn: int
    observation: int
    #: The most tokens after the prompt, in a turn and all that it sees.
    limit: int

    @property
    def longest(self) -> int:
        """The most tokens after the prompt in one sequence."""
        observations, keep = self.env.max_turns - 1, self.env.keep_images
        whole = observations if keep is None else min(observations, keep)
        shown = whole * self.observation + (observations - whole) * DROPPED_TOKENS
        return min(self.env.max_turns * self.turn + shown, self.limit)

    @property
    def images(self) -> int:
        """The most that an episode is shown, if its turns are short."""
        shown = self.env.max_turns - 1
        if self.env.keep_images is None:
            return min(shown, self.env.max_images, self.limit // self.observation)
        return shown


def made_up_group(spec: ModelSpec, dtype: torch.dtype, prompt: int, n: int, play: Play) -> Group:
    image_tokens = max(play.observation - DROPPED_TOKENS, 1) if play.env.max_images else 0
    observation = random_prompt(spec, play.observation, image_tokens, dtype)
    group = Group(0, random_prompt(spec, prompt, prompt, dtype), "", {})
    group.episodes = [_episode(spec, group.prompt, observation, play) for _ in range(n)]
    return group


def micro_batches(group: Group, packing: Packing) -> list[TensorDict]:
    batch = ready_to_update([group])
    (numbers,) = schedule(batch, 1, packing)
    parts = (numbers == number for number in range(1, numbers.max() + 1))
    return [from_rows(rows) for rows in cut(batch, parts)]


def cost(micros: list[TensorDict], packing: Packing) -> float:
    """Of all of them on one rank, in which each picture needs the tower once."""
    nodes = (node for micro in micros for tree in column(micro, "tree") for node in tree.nodes)
    placeholders = {p.key: len(p.placeholders) for node in nodes for p in node.pictures}
    tokens = sum(tokens_fed(micro, packing.shared) for micro in micros)
    return tokens + packing.media_cost * sum(placeholders.values())


def _episode(spec: ModelSpec, prompt: Segment, observation: Segment, play: Play) -> Episode:
    episode = Episode([random_turn(spec, min(play.turn, play.limit))])
    shown, dropped = [*episode.segments], 0
    for images in range(1, play.env.max_turns):
        new = as_another(observation)
        before, dropped = dropped, play.env.images_to_drop(images) if new.pictures else 0
        shown.append(new)
        for number in range(before, dropped):
            shown[2 * number + 1] = Segment(np.full(DROPPED_TOKENS, spec.filler_id))
        room = play.limit - sum(len(segment.ids) for segment in shown)
        if room < 1 or (new.pictures and images - dropped > play.env.max_images):
            break
        episode.segments.append(new)
        if dropped > before:
            episode.contexts[len(episode.segments)] = [prompt, *shown]
        episode.segments.append(turn := random_turn(spec, min(play.turn, room)))
        shown.append(turn)
    return episode
