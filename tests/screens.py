"""Episodes that forget, and plain transformers on a separate sequence for each of their calls."""

import torch

from tests import screen_envs
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import image_row, picture, text_row
from tests.runs import rollouts
from tests.screen_envs import SIZE, screenshot
from tests.sessions import tiny_session

KINDS = ("Screens", "Stripping", "Summarising")
SLIDING, FOLDING = (2, 1), (3, 2)


def screens_session(model, folder, window, has_images=True):
    factories = ", ".join(f"{kind}: '{screen_envs.__name__}:{kind}'" for kind in KINDS)
    return [
        *tiny_session(model, folder),
        f"env.factory={{{factories}}}",
        f"env.kwargs={{has_images: {has_images}}}",
        f"env.keep_images={window[0]}",
        f"env.drop_images={window[1]}",
        "env.max_tokens=900",
        "rollout.n=2",
        "rollout.max_tokens=4",
        "trainer.save_every=0",
    ]


def screen_rows(has_images=True):
    with_image = image_row() if has_images else text_row()
    return [
        with_image | {"environment": "Screens", "differs": True},
        text_row() | {"environment": "Screens", "differs": False},
        with_image | {"environment": "Stripping", "differs": False},
        text_row() | {"environment": "Summarising", "differs": True},
    ]


def contexts_of(line):
    """The ids that each call saw, and those that it sampled, from a line of `rollouts/`."""
    before = []
    for call in line["calls"]:
        context = before[: call["kept"]] + call["context_ids"]
        yield context, call["completion_ids"]
        before = context + call["completion_ids"]


def images_seen(row, line, window):
    """For each turn, by the rules in the manual."""
    replies = [message["content"] for message in line["messages"] if message["role"] == "assistant"]
    given = [picture(round(1000 * line["turn_rewards"][0]), SIZE)]
    given += [screenshot(reply, turn) for turn, reply in enumerate(replies, 1)]
    kept = []
    for turn, image in enumerate(given[: len(replies)]):
        kept = [*kept, image]
        if len(kept) > window[0]:
            kept = kept[window[1] :]
        is_summary = row["environment"] == "Summarising" and turn > 1
        yield [image] if is_summary else row.get("images", []) + kept


class CallOracle(Oracle):
    def call_log_probs(self, context, completion, images):
        ids = torch.tensor([context + completion])
        inputs = {}
        if images:
            inputs = self.encode({"prompt": "", "images": images})
            is_image = ids == self.model.config.image_token_id
            inputs |= {name: is_image.long() for name in inputs if name.endswith("token_type_ids")}
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        logits = self.logits(inputs)[len(context) - 1 : -1]
        logits[:, self.banned] = -torch.inf
        return logits.log_softmax(-1)[torch.arange(len(completion)), completion]

    def episode_log_probs(self, row, line, window):
        """A tensor for each turn."""
        sees = hasattr(self.model.config, "vision_config")
        seen = [*images_seen(row, line, window)] if sees else [[]] * line["turns"]
        numbers = {}
        for call, images in zip(line["calls"], seen, strict=True):
            assert call["images"] == [numbers.setdefault(i.tobytes(), len(numbers)) for i in images]
        pairs = zip(contexts_of(line), seen, strict=True)
        return [self.call_log_probs(*call, images) for call, images in pairs]

    def expect(self, rows, lines, window):
        """The gradients of the mean over tokens, with the advantages that the lines state."""
        self.model.zero_grad()
        terms = [
            -advantage * log_probs
            for line in lines
            for log_probs, advantage in zip(
                self.episode_log_probs(rows[line["row"]], line, window),
                line["turn_advantages"],
                strict=True,
            )
        ]
        torch.cat(terms).mean().backward()
        return gradients(self.model)


def assert_one_step_equals_the_oracle(session, model, window, recorded_gradients, has_images=True):
    """Gives the step's metrics and its lines."""
    rows = screen_rows(has_images)
    rows = rows if has_images else rows[2:]  # The others forget nothing.
    groups = session.sample(rows)
    assert not any(episode.penalty_cause for group in groups for episode in group.episodes)
    session.log(metrics := session.update(groups, lr=0))
    lines = rollouts(session.folder, session.step)
    assert all(line["turns"] == screen_envs.TURNS for line in lines)
    expected, found = CallOracle(model).expect(rows, lines, window), recorded_gradients()
    error = relative_error({name: found[name] for name in expected}, expected)
    print(
        f"The gradients differ by {error:.1e}; the mismatch is {metrics['mismatch/mean_abs']:.1e}"
    )
    assert error < 1e-4 and metrics["mismatch/mean_abs"] < 1e-4
    return metrics, lines
