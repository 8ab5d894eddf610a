"""The transformers engine over several turns, against one pass over each whole conversation."""

import numpy as np
import pytest
import torch

from rlvlm.chat.conversation import ToolResult
from rlvlm.chat.observations import ObservationEncoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.models.adapters import ADAPTERS
from rlvlm.settings import Sampling
from rlvlm.settings.data import DataSettings
from rlvlm.workers.rollout import prefixes
from rlvlm.workers.rollout.engine import EpisodeKey, Request
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from tests.conftest import extra
from tests.engines import rollout_setup, to_the_end
from tests.rows import image_row, picture, text_row
from tests.tiny import BUILDERS

USUAL = ("qwen3_5_moe", "gemma3")
TESTED = [own for own in BUILDERS if own.removesuffix("_small") in ADAPTERS]
FAMILIES = [own if own in USUAL else extra(own) for own in TESTED]


def play(engine, keys):
    """Three turns of each episode, in turn. Gives log-probs, routes, and the tokens fed again."""
    encoder, sees = PromptEncoder(engine.spec, DataSettings()), engine.spec.adapter.modalities()
    row = open_rows([image_row() if sees else text_row()], DataSettings(), "data.train")[0]
    prompt, sampling = encoder.encode(row).prompt, Sampling(1, 1.0, max_tokens=5, ignore_eos=True)
    shown = [picture(3, (64, 32)), "Closer.", picture(4)] if sees else ["Closer."]
    episodes, routes, fed = [[] for _ in keys], [[] for _ in keys], []
    layer = engine.model.get_decoder().layers[0]
    with layer.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1])):
        for seen in (shown, ["Go on."], None):
            for seed, (key, segments) in enumerate(zip(keys, episodes, strict=True)):
                start = routes[seed][-1].end if routes[seed] else 0
                request = Request(prompt, sampling, seed, 0, [*segments], key, True, start)
                (turn,) = to_the_end(engine, [request])[request.id]
                segments += turn.segments
                routes[seed] += turn.routes
                if seen:
                    given = row, [ToolResult(seen)], int(turn.ids[-1]), 999
                    segments.append(ObservationEncoder(encoder).encode_results(*given).segment)
    once = len(prompt.ids) + sum(sum(len(s.ids) for s in own) - 1 for own in episodes)
    log_probs = [s.values["rollout_log_probs"] for own in episodes for s in own if s.sampled]
    experts = [part.experts.tolist() for own in routes for part in own]
    return np.concatenate(log_probs), experts, sum(fed) - once


@pytest.mark.parametrize("family", FAMILIES)
def test_later_turns_go_on_exactly_from_their_caches(tiny, family, monkeypatch):
    setup = rollout_setup(tiny(family))
    setup.keeps_routes = family.endswith("moe")
    engine = TransformersEngine(setup)
    expected, experts, _ = play(engine, [None] * 3)
    assert bool(experts) == setup.keeps_routes
    for group, room in enumerate((prefixes.KEPT_BYTES, 1)):
        monkeypatch.setattr(prefixes, "KEPT_BYTES", room)
        found, routes, repeated = play(engine, [EpisodeKey(group, number) for number in range(3)])
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)
        assert routes == experts and (repeated > 0) == (room == 1)
