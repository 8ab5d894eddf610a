"""DPO (Rafailov et al. 2023). A pair is one group, so its image and prompt are computed once.

Arguments are extra overrides.
"""

import sys

import torch
from PIL import Image

import rlvlm

BETA = 0.1


def dpo_step(session: rlvlm.Session, pairs: list[dict]) -> dict[str, float]:
    """A pair has a `prompt`, any `images`, and the texts `chosen` and `rejected`."""
    groups = session.demonstrate(
        [[pair | {"completion": pair[side]} for side in ("chosen", "rejected")] for pair in pairs]
    )

    def totals(role: str) -> torch.Tensor:
        """(pairs, 2): the log-prob of each whole answer."""
        by_group = session.log_probs(groups, role)
        return torch.tensor([[tokens.sum() for tokens in answers] for answers in by_group])

    gains = totals("actor") - totals("reference")
    margins = BETA * (gains[:, 0] - gains[:, 1])
    # The loss is the mean of −log sigmoid(margin). Its gradient is that of the two answers'
    # log-probs, each times this weight, with opposite signs.
    weights = BETA * torch.sigmoid(-margins) / len(pairs)
    for group, weight in zip(groups, weights, strict=True):
        chosen, rejected = group.episodes
        chosen.advantage, rejected.advantage = weight, -weight
    session.forward_backward(groups, loss="likelihood", aggregation="sum")
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    return session.optim_step() | {"loss": loss, "dpo/accuracy": (margins > 0).float().mean()}


if __name__ == "__main__":
    colours = ["red", "green", "blue", "yellow"]
    pairs = [
        {"prompt": "What color is this?", "images": [Image.new("RGB", (64, 64), right)]}
        | {"chosen": f"It is {right}.", "rejected": f"It is {wrong}."}
        for right, wrong in zip(colours, colours[1:] + colours[:1], strict=True)
    ]
    overrides = ["recipe=cpu_sft", "actor.warmup_steps=0", "trainer.steps=4", *sys.argv[1:]]
    with rlvlm.Session(overrides) as session:
        while not session.finished:
            session.log(dpo_step(session, pairs))
