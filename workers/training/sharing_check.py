"""The start-up comparison: an untested family takes a shortcut only if it changes nothing."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rlvlm.batch import collate
from rlvlm.episode import Episode, Segment
from rlvlm.errors import BadRow, UserError, require
from rlvlm.models.forward.feature_cache import FeatureCache
from rlvlm.models.forward.layouts import plain_layout, shared_layout
from rlvlm.models.forward.policy import Policy
from rlvlm.models.forward.sharing.attention import NotShareable
from rlvlm.models.forward.sharing.indexed import indexed_layers
from rlvlm.models.forward.sharing.recurrent import delta_layers
from rlvlm.models.spec import ModelSpec
from rlvlm.settings.data import DataSettings

# Mean absolute log-prob differences that rounding alone can explain.
NOISE = {torch.float32: 1e-4, torch.bfloat16: 0.06}


@torch.no_grad()
def choose_paths(
    policy: Policy,
    spec: ModelSpec,
    share_prefix: bool,
    longest: int,
    device: torch.device,
    ranks: Any = None,
) -> list[str]:
    """Switches on chunked logits and packed trees where they are exact, and says where not.

    `ranks` is the process group that splits each sequence, which only packed trees allow.
    """
    notes, packs = [], share_prefix or ranks is not None or spec.adapter.always_packs
    obstacle = unknown_layers(spec)
    if not spec.adapter.tested and spec.processor is not None:  # The probe needs a processor.
        batch = _probe(spec)
        plain = plain_layout(batch, spec, device)
        chunked, linear = policy(plain)[0], not policy.model_computes_logits
        policy.model_computes_logits = True
        expected = policy(plain)[0]
        policy.model_computes_logits = not (
            linear and torch.allclose(chunked, expected, rtol=0, atol=1e-5)
        )
        if policy.model_computes_logits:
            notes.append("This model edits its logits after its head, so they are not chunked.")
        if packs and not obstacle:
            policy.share_prefix(True)
            shared = shared_layout(batch, spec, device, FeatureCache([batch], device, False), ranks)
            trees = shared.inputs["packed_trees"]
            trees.longest = max(trees.longest, longest)  # The run's sequences may pass a window.
            try:
                gap = float((policy(shared)[0] - expected).abs().mean())
                if not gap <= NOISE[policy.dtype]:
                    obstacle = f"sharing changed its log-probs by {gap:.2g}"
            except NotShareable as error:
                obstacle = str(error)
            except (TypeError, ValueError, RuntimeError, LookupError) as error:
                obstacle = f"it can't run packed trees ({type(error).__name__})"
    require_splittable(spec, ranks.size() if ranks else 1, obstacle)
    policy.share_prefix(packs and not obstacle)
    if share_prefix and obstacle:
        notes.append(f"This model runs plain sequences, without a shared prefix: {obstacle}.")
    return notes


def unknown_layers(spec: ModelSpec) -> str | None:
    """Names the layers that would pass something on from one packed sequence to the next."""
    kinds = set(getattr(spec.config.get_text_config(), "layer_types", None) or [])
    kinds -= {"full_attention", "sliding_attention"}
    if kinds and delta_layers(spec.skeleton):
        kinds -= {"linear_attention"}
    if kinds and indexed_layers(spec.skeleton):
        kinds -= {"indexed_attention"}
    return f"it has {', '.join(sorted(kinds))} layers" if kinds else None


def require_splittable(spec: ModelSpec, ranks: int, obstacle: str | None = None) -> None:
    """`obstacle` is why it can't run packed trees, if running it has shown that."""
    if ranks == 1:
        return
    if obstacle := obstacle or unknown_layers(spec):
        raise UserError(f"model.path={spec.path} needs actor.context_parallel=1: {obstacle}.")
    text, names = spec.config.get_text_config(), ("num_attention_heads", "linear_num_key_heads")
    heads = math.gcd(*(getattr(text, name, 0) for name in names))
    fits = f"a divisor of {heads}, to split the heads of model.path={spec.path}"
    require("actor.context_parallel", ranks, heads % ranks == 0, fits)


def _probe(spec: ModelSpec) -> TensorDict:
    """Two groups, the second with an image if the model takes one."""
    # Here, so that a tested family trains where the libraries for data are absent.
    from PIL import Image

    from rlvlm.chat.prompts import PromptEncoder
    from rlvlm.data.readers.sources import open_rows

    question = "Name three colours that you can see, and say where they are."
    image = Image.effect_mandelbrot((224, 224), (-2, -1.5, 1, 1.5), 50).convert("RGB")
    data = [{"prompt": question, "images": []}, {"prompt": "What is this?", "images": [image]}]
    settings = DataSettings(max_prompt_tokens=2**20)
    rows, encoder = open_rows(data, settings, "the probe"), PromptEncoder(spec, settings)
    groups = [encoder.encode(rows[0])]
    with suppress(BadRow):
        groups.append(encoder.encode(rows[1]))
    words = spec.tokenizer(f" {question}" * 3, add_special_tokens=False)["input_ids"][:24]
    for group in groups:
        turns = np.split(np.array(words), [12, 16])
        group.episodes = [Episode([Segment(ids, sampled=True)]) for ids in turns]
    return collate(groups)
