"""Episodes of several turns: made-up ones with an oracle, and a policy that follows a script."""

import json

import numpy as np
import torch

from rlvlm.batch import collate, set_tokens
from rlvlm.chat.conversation import ToolResult
from rlvlm.chat.observations import ObservationEncoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.episode import Episode, Segment
from rlvlm.settings.data import DataSettings
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from tests.oracle import Oracle, gradients
from tests.rows import image_row, images_row, picture, text_row

ROWS = [image_row(), text_row(), images_row()]
#: Each episode's turns and observations, in turn. A turn that ends in … was cut at its limit.
SCRIPTS = [
    ["Seven."],
    ["Look.", [picture(3, (64, 32)), "Closer."], "Eight."],
    ["Wait…", ["Go on."], "Again", ["A", picture(4, (32, 32)), "B", picture(5, (32, 80))], "9…"],
    ["a", [picture(6, (16, 48))], "bb", ["Text."], "c", [picture(7), "Last."], "Done."],
]


def made_up_episodes(spec, rows=ROWS):
    """A scored batch in which each row has every script, in another rotation."""
    encoder, rng = PromptEncoder(spec, DataSettings()), np.random.default_rng(0)
    opened, groups = open_rows(rows, DataSettings(), "data.train"), []
    for index in range(len(rows)):
        groups.append(group := encoder.encode(opened[index]))
        for script in _scripts(index, rows[index], spec.config):
            segments = []
            for item in script:
                if isinstance(item, str):
                    text = item.removesuffix("…") if item.endswith("…") else f"{item}<|im_end|>"
                    ids = np.array(spec.tokenizer.encode(text, add_special_tokens=False))
                    values = {"ref_log_probs": rng.random(len(ids)) - 6}
                    segments.append(Segment(ids, item, True, values))
                else:
                    given = opened[index], [ToolResult(item)], int(segments[-1].ids[-1]), 999
                    segments.append(ObservationEncoder(encoder).encode_results(*given).segment)
            group.episodes.append(Episode(segments, reward=rng.random()))
    return collate(groups)


def _scripts(index, row, config):
    """Without their pictures, where transformers can't take those in one call with the row's."""
    scripts = SCRIPTS[index:] + SCRIPTS[:index]
    alone = "videos" in row and config.model_type in ("glm4v", "smolvlm")
    if hasattr(config, "vision_config") and not alone:
        return scripts
    return [[item if isinstance(item, str) else ["Seen."] for item in own] for own in scripts]


class EpisodeOracle(Oracle):
    """Renders, processes and runs each whole conversation at once."""

    def turn_log_probs(self, row, script):
        text, images = self.text(row), list(row.get("images", []))
        spans, videos = [], row.get("videos", [])
        for item in script:
            if isinstance(item, str):
                start = self.process(text, images, videos)["input_ids"].shape[1]
                text += item.removesuffix("…") if item.endswith("…") else f"{item}<|im_end|>"
                spans += range(start, self.process(text, images, videos)["input_ids"].shape[1])
                continue
            parts = [
                {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"}
                for p in item
            ]
            text += "" if text.endswith("<|im_end|>") else "<|im_end|>"
            text += "\n" + self.processor.apply_chat_template(
                [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False
            )
            images += [part for part in item if not isinstance(part, str)]
        inputs, spans = self.process(text, images, videos), torch.tensor(spans)
        logits = self.logits(inputs)[spans - 1]
        logits[:, self.banned] = -torch.inf
        return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, spans, None])[:, 0]

    def expect(self, batch, rows=ROWS):
        """GRPO's gradients. The batch gets the oracle's log-probs as its rollout's."""
        self.model.zero_grad()
        every = [
            self.turn_log_probs(row, script)
            for index, row in enumerate(rows)
            for script in _scripts(index, row, self.model.config)
        ]
        log_probs, rewards, sampled = torch.cat(every), batch["rewards"], batch["sampled"].values()
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        advantages = advantages.flatten().repeat_interleave(torch.tensor([*map(len, every)]))
        difference = batch["ref_log_probs"].values()[sampled] - log_probs
        kl = difference.exp() - difference - 1
        (-advantages.float() * (log_probs - log_probs.detach()).exp() + 0.04 * kl).mean().backward()
        spread = torch.zeros(len(sampled)).masked_scatter(sampled, log_probs.detach())
        set_tokens(batch, "rollout_log_probs", spread)
        return gradients(self.model)


def follow(patch, script):
    """Makes the transformers engine write `script(row, sample, turn)`, with its own log-probs."""
    sample, draw, forced = TransformersEngine._sample, TransformersEngine._draw, {}

    def scripted(engine, work):
        turn = len(work.request.earlier) // 2
        text = script(work.request.row, work.request.episode.episode, turn)
        ids = engine.spec.tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False)
        forced["token"] = ids[len(work.live[0].ids)]
        return sample(engine, work)

    def drawn(engine, logits, sampling, generator):
        token = torch.tensor([[forced["token"]]], device=logits.device)
        with patch.context() as inner:
            inner.setattr(torch, "multinomial", lambda *args, **named: token)
            return draw(engine, logits, type(sampling)(temperature=1.0), generator)

    patch.setattr(TransformersEngine, "_sample", scripted)
    patch.setattr(TransformersEngine, "_draw", drawn)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


#: An environment for a random policy: 1 to 4 turns, with texts and images of several sizes.
WANDER = """
import random
from PIL import Image

class Wander:
    def reset(self, **row):
        self.left = random.randint(1, 4)

    def step(self, text):
        self.left -= 1
        size = random.choice([(32, 32), (64, 32), (32, 80)])
        image = Image.frombytes("RGB", size, random.randbytes(size[0] * size[1] * 3))
        seen = random.choice([[image], ["Here: ", image, "<|im_end|>"], "Text.", [image, image]])
        return seen, len(text.encode()) % 3, not self.left
"""


def wandering(folder):
    (folder / "wander.py").write_text(WANDER)
    return [f"env.factory={folder}/wander.py:Wander", "env.max_tokens=400", "env.max_images=6"]
