"""The experts that a model really uses, seen where its experts get their input."""

import shutil
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from rlvlm.batch import by_episode, collate, rows_of
from rlvlm.episode import Episode, Routes, Segment
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from tests.engines import RecordingFsdp, prompt_groups
from tests.oracle import Oracle, relative_error
from tests.rows import mixed_rows


@contextmanager
def experts_used(model):
    """A list that gets the sorted experts (tokens, k) of each MoE layer that runs."""
    used = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                note = module.register_forward_pre_hook
                hooks.enter_context(note(lambda _, args: used.append(args[1].sort().values)))
        yield used


def share_unlike_transformers(path, rows, batch):
    """Of the tokens that were fed, the share whose routes plain transformers doesn't take."""
    oracle, unlike = Oracle(path), []
    for row, group, completions in zip(rows, rows_of(batch), by_episode(batch), strict=True):
        tree = group["tree"]
        by_node = group["routes"].split([node.length for node in tree.nodes])
        for leaf in tree.leaves:
            with torch.no_grad(), experts_used(oracle.model) as used:
                oracle.distribution(row, completions[leaf.episode])
            routes = torch.cat([by_node[node] for node in tree.path(leaf)])
            assert (routes[-1] == -1).all()
            found = routes[:-1].sort().values
            unlike.append((found != torch.stack(used, 1)[:-1]).flatten(1).any(1))
    return float(torch.cat(unlike).float().mean())


class Disturbed(RecordingFsdp):
    """An actor whose routers read their input in the wrong order, which no weight sync passes on.

    In fp32, the same actor left to itself chooses as the rollout did, and so is the oracle.
    """

    def forward_backward(self, batch, schedule=None, loss=None):
        routers = {
            name: module
            for name, module in self.model.named_modules()
            if name.endswith((".gate", ".router"))
        }

        def run(batch, rolled):
            self.discard_gradients()
            with experts_used(self.model) as used, ExitStack() as hooks:
                for router in routers.values() if rolled else ():
                    note = router.register_forward_pre_hook
                    hooks.enter_context(note(lambda _, args: args[0].roll(1, -1)))
                totals = RecordingFsdp.forward_backward(self, batch, schedule, loss)
            return totals, torch.cat(used), self.gradients_so_far()

        _, expected, free = run(batch.exclude("routes"), False)
        assert not torch.equal(run(batch.exclude("routes"), True)[1], expected)
        totals, _, replayed = run(batch, False)
        assert totals["rerouted"] == 0 < totals["replayed"] == totals["forward_tokens"]
        assert relative_error(replayed, free) < 1e-5
        last, used, gradients = run(batch, True)
        assert torch.equal(used, expected)
        of_routers = [value for name, value in gradients.items() if name.startswith((*routers,))]
        assert self.lora or (of_routers and all(value.any() for value in of_routers))
        return totals | {"rerouted": last["rerouted"]}  # Its log-probs would stop the run.


def routed_rollout(path, lengths=(5, 1, 9)):
    """A batch with plain transformers' routes, and those routes as one packed sequence has them."""
    oracle, rng, rows = Oracle(path), np.random.default_rng(0), mixed_rows("image")
    groups, packed = prompt_groups(ModelSpec(ModelSettings(path)), rows), []
    for row, group in zip(rows, groups, strict=True):
        for length in lengths:
            ids = rng.integers(256, size=length)
            with torch.no_grad(), experts_used(oracle.model) as used:
                oracle.distribution(row, torch.tensor(ids))
            experts = torch.stack(used, 1)[:-1]
            packed.append(experts[len(group.prompt.ids) if group.episodes else 0 :])
            values = {f"{role}_log_probs": rng.random(length) - 6 for role in ("rollout", "ref")}
            episode = Episode([Segment(ids, sampled=True, values=values)], False, rng.random())
            episode.routes = [Routes(0, experts.short().numpy())]
            group.episodes.append(episode)
    batch, given = collate(groups), torch.cat(packed)
    batch["routes"].values()[2] = given[2] = -1  # A token with no route.
    return batch, given


def disturbed(path, folder):
    torch.manual_seed(0)
    model = Oracle(shutil.copytree(path, folder / "disturbed")).model
    for layer in model.get_decoder().layers:
        layer.mlp.gate.weight.data += 0.03 * torch.randn_like(layer.mlp.gate.weight)
    model.save_pretrained(folder / "disturbed")
    return str(folder / "disturbed")
