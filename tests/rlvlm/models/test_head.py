from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlvlm.models.forward import head
from rlvlm.models.forward.head import Distribution
from rlvlm.settings import Truncation

WORDS, HIDDEN, BANNED = 11, 5, torch.tensor([0, 7])


def by_autograd(features, targets, weight, bias, temperature):
    logits = features if weight is None else torch.nn.functional.linear(features, weight, bias)
    allowed = torch.tensor([word for word in range(WORDS) if word not in BANNED])
    distribution = torch.distributions.Categorical(logits=logits[:, allowed].float() / temperature)
    return distribution.log_prob(torch.searchsorted(allowed, targets)), distribution.entropy()


def assert_equal_to_autograd(tokens, layer, temperature, used, dtype, **tolerance):
    torch.manual_seed(0)
    shapes = {
        "none": [(tokens, WORDS)],
        "plain": [(tokens, HIDDEN), (WORDS, HIDDEN)],
        "biased": [(tokens, HIDDEN), (WORDS, HIDDEN), (WORDS,)],
    }[layer]
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    before = [value.clone() for value in inputs]
    features, weight, bias = [*inputs, None, None][:3]
    targets, upstream = torch.randint(1, 7, (tokens,)), torch.randn(2, tokens)
    found = Distribution(BANNED, temperature).log_probs_and_entropy(features, targets, weight, bias)
    expected = by_autograd(features, targets, weight, bias, temperature)
    torch.testing.assert_close(found, expected, **tolerance)
    gradients = [
        torch.autograd.grad([outputs[i] for i in used], inputs, [upstream[i] for i in used])
        for outputs in (found, expected)
    ]
    torch.testing.assert_close(*gradients, **tolerance)
    assert all(map(torch.equal, inputs, before))


@given(
    tokens=st.integers(1, 9),
    chunk=st.integers(1, 10),
    layer=st.sampled_from(["none", "plain", "biased"]),
    temperature=st.sampled_from([0.7, 1.0]),
    used=st.sampled_from([(0,), (1,), (0, 1)]),
)
def test_values_and_gradients_equal_autograd(tokens, chunk, layer, temperature, used):
    with mock.patch.object(head, "CHUNK_LOGITS", chunk * WORDS):
        assert_equal_to_autograd(tokens, layer, temperature, used, torch.float32)


@pytest.mark.parametrize("layer", ["none", "biased"])
def test_bf16_equals_autograd_within_its_rounding(layer, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 4 * WORDS)
    assert_equal_to_autograd(9, layer, 0.7, (0, 1), torch.bfloat16, rtol=0.02, atol=0.02)


def test_a_near_certain_token_keeps_its_precision_among_large_logits():
    logits = torch.tensor([[0.0, 90.0, 100.0]])
    log_prob, entropy = Distribution(BANNED[:1], 1.0).log_probs_and_entropy(
        logits, torch.tensor([2]), None
    )
    assert float(log_prob) == pytest.approx(-4.54e-5, rel=0.01)
    assert float(entropy) == pytest.approx(4.99e-4, rel=0.01)


@pytest.mark.parametrize("words", [1, 2, 5])
def test_chunks_of_words_may_be_all_banned_or_far_below_the_others(words, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 2 * words)
    logits, targets = torch.linspace(-300, 300, WORDS), torch.tensor([1, 10])
    logits = torch.stack([logits, logits.flip(0)])
    found = Distribution(BANNED, 1.0).log_probs_and_entropy(logits, targets, None)
    torch.testing.assert_close(found, by_autograd(logits, targets, None, None, 1.0))


def test_bf16_gradients_are_as_exact_in_many_chunks_as_in_one(monkeypatch):
    torch.manual_seed(0)
    features, weight = (torch.randn(size, 8).bfloat16().requires_grad_() for size in (1024, 256))
    targets, errors = torch.randint(8, 256, (1024,)), []

    def gradients(*inputs):
        found = Distribution(BANNED, 1.0).log_probs_and_entropy(inputs[0], targets, inputs[1])[0]
        return torch.autograd.grad(found.sum(), inputs)

    exact = gradients(*(part.detach().float().requires_grad_() for part in (features, weight)))
    for size in (2**20, 2**10):
        monkeypatch.setattr(head, "CHUNK_LOGITS", size)
        pairs = zip(gradients(features, weight), exact, strict=True)
        errors.append(torch.tensor([(a - b).norm() / b.norm() for a, b in pairs]))
    assert (errors[1] < 1.3 * errors[0]).all()


@pytest.mark.parametrize("chunk", [2, 9])
def test_a_cut_support_reaches_down_to_the_target(chunk, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", chunk * WORDS)
    torch.manual_seed(0)
    logits, targets = torch.randn(9, WORDS, requires_grad=True), torch.randint(WORDS, (9,))
    lowest = torch.minimum(logits.topk(3).values[:, -1], logits[range(9), targets])
    kept = torch.distributions.Categorical(
        logits=logits.masked_fill(logits < lowest[:, None], -1e9)
    )
    expected = kept.log_prob(targets), kept.entropy()
    found = Distribution(BANNED[:0], 1.0, truncation=Truncation(top_k=3)).log_probs_and_entropy(
        logits, targets, None
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(sum(own).sum(), logits) for own in (found, expected))
    )
