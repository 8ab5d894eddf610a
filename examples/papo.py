"""PAPO (Wang et al. 2025): GRPO, and a bonus for tokens that depend on the image.

The bonus is the KL between the policy with the image and with most of it masked. The masked pass
has no gradient, and the paper's optional entropy terms are left out. Arguments are extra overrides.
"""

import random
import sys
from statistics import fmean, stdev

from PIL import Image

import rlvlm

KL_WEIGHT, MASKED_SHARE, PATCH = 0.02, 0.6, 14


def masked(image: Image.Image, seed: str) -> Image.Image:
    image, chance = image.convert("RGB"), random.Random(seed)
    for x in range(0, image.width, PATCH):
        for y in range(0, image.height, PATCH):
            if chance.random() < MASKED_SHARE:
                image.paste((0, 0, 0), (x, y, x + PATCH, y + PATCH))
    return image


def train(session: rlvlm.Session) -> None:
    for rows in session.batches():
        groups = session.sample(rows)
        # The seed follows from the step, so that a resumed run masks the same patches.
        blind_rows = [
            row.with_images([masked(image, f"{session.step} {n}") for image in row.images()])
            for n, row in enumerate(rows)
        ]
        seeing, blind = session.log_probs(groups), session.log_probs(groups, rows=blind_rows)
        estimates = []
        for group, with_image, without in zip(groups, seeing, blind, strict=True):
            rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
            if len(rewards) < 2:
                continue
            mean, spread = fmean(rewards), stdev(rewards) + 1e-6
            for episode, seen, unseen in zip(group.episodes, with_image, without, strict=True):
                if episode.reward is not None:
                    # The estimate of the KL is exp(d) − d − 1. An advantage multiplies the gradient
                    # of a token's log-prob, so it takes the estimate's slope in that log-prob.
                    d = (unseen - seen).clamp(max=20)
                    estimates += (d.exp() - d - 1).tolist()
                    episode.advantage = (episode.reward - mean) / spread + KL_WEIGHT * (1 - d.exp())
        session.log(session.update(groups) | {"papo/kl": fmean(estimates or [0])})


if __name__ == "__main__":
    with rlvlm.Session(["recipe=quickstart", *sys.argv[1:]]) as session:
        session.run(train)
