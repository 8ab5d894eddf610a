"""The KL term, against exact divergences and against plain transformers."""

import pytest
import torch

import rlvlm
from rlvlm.algorithm.losses import kl_estimate
from tests.conftest import extra
from tests.oracle import Oracle
from tests.rows import read_jsonl
from tests.runs import metrics, rollouts, text_run

FORMULAS = {"k1": lambda d: d, "k2": lambda d: d**2 / 2, "k3": lambda d: (-d).exp() + d - 1}


def divergence(first, second):
    return (first.exp() * (first - second)).sum()


@pytest.mark.parametrize("estimator", FORMULAS)
def test_the_expected_gradient_is_that_of_an_exact_divergence(estimator):
    """The policy is a distribution over five tokens, so its expectations are sums."""
    generator = torch.Generator().manual_seed(0)
    logits, reference = torch.randn(2, 5, dtype=torch.float64, generator=generator)
    policy, reference = logits.requires_grad_().log_softmax(0), reference.log_softmax(0)
    mean = (policy.exp().detach() * kl_estimate(estimator, policy, reference)).sum()
    exact = divergence(reference, policy) if estimator == "k3" else divergence(policy, reference)
    found, expected = (torch.autograd.grad(kl, logits, retain_graph=True) for kl in (mean, exact))
    torch.testing.assert_close(found, expected)
    if estimator != "k2":  # Its value is biased.
        torch.testing.assert_close(mean, divergence(policy, reference))


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["k1", extra("k2"), extra("k3")])
def test_a_run_is_pulled_back_only_once_it_has_left_the_reference(tiny, local, tmp_path, estimator):
    def varies_at_step_2(completions: list[str], step):
        return [float(index) if step[0] == 2 else 0.0 for index in range(len(completions))]

    run = [*text_run(tiny, tmp_path), "algorithm.kl_coef=1", f"algorithm.kl_estimator={estimator}"]
    run += ["actor.weight_decay=0"]
    folder = rlvlm.train(run, rewards=[varies_at_step_2])
    assert metrics(folder)[0]["grad_norm"] < 1e-5
    policy, reference = Oracle(folder / "model"), Oracle(tiny("llama"))
    rlvlm.train([*run, "trainer.steps=3"], rewards=[varies_at_step_2])

    rows, differences = read_jsonl(tmp_path / "rows.jsonl"), []
    for line in rollouts(folder, 3):
        sample = rows[line["row"]], torch.tensor(line["completion_ids"])
        differences.append(policy.log_probs(*sample) - reference.log_probs(*sample).detach())
    difference = torch.cat(differences)
    last = metrics(folder)[-1]
    assert last["kl"] == pytest.approx(FORMULAS[estimator](difference).mean().item(), rel=1e-3)
    FORMULAS["k2" if estimator == "k1" else estimator](difference).mean().backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in policy.model.parameters()])
    assert last["grad_norm"] == pytest.approx(norm.item(), rel=1e-3) and norm > 1e-3
