"""Replay on each family's own layers, against that family's router."""

from functools import partial

import pytest
import torch
import transformers as tf
from torch._dynamo.testing import CompileCounterWithBackend

from rlvlm.errors import TrainingError, UserError
from rlvlm.models.forward.routing import MIXINGS, Replay, find_routers, recording
from rlvlm.models.structure import blocks, checkpoint_blocks, compile_blocks
from tests.conftest import extra
from tests.oracle import gradients, relative_error
from tests.tiny import TEXT

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GROUPED |= {"n_group": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
ATTENDING = EXPERTS | {"layer_types": ["full_attention"] * 3, "shared_expert_intermediate_size": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
INDEXER |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
FAMILIES = {
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "hidden_size_per_layer_input": 0,
    },
    "glm4_moe": GROUPED | {"norm_topk_prob": False},
    "glm4v_moe_text": GROUPED | {"rope_parameters": ROPE},
    "mixtral": {"num_local_experts": 8},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2, "head_dim": 16},
    "qwen2_moe": ATTENDING,
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_next": ATTENDING,
    "qwen3_vl_moe_text": EXPERTS,
    "qwen3_5_moe_text": ATTENDING,
    "qwen4_exp_text": ATTENDING | INDEXER,
}
USUAL = ("gemma4_text", "glm4v_moe_text", "mixtral", "qwen2_moe")  # One for each kind of mixing.


def decoder(family, **options):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **TEXT | {"num_hidden_layers": 3} | options)
    model = tf.AutoModel.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.06)
    return model


def run(model, tokens=24):
    """The gradients, and the experts (tokens, MoE layers, k) as the experts' modules got them."""
    ids, used = torch.arange(tokens).view(2, -1), []
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [own.register_forward_pre_hook(lambda _, args: used.append(args[1])) for own in experts]
    model.zero_grad()
    output = model(input_ids=ids, use_cache=False).last_hidden_state
    (output * torch.linspace(-1, 1, output.shape[2])).sum().backward()
    for hook in hooks:
        hook.remove()
    return gradients(model), torch.stack(used, 1)


def test_every_known_router_is_tested():
    models = (decoder(family, **options) for family, options in FAMILIES.items())
    assert {type(own).__name__ for m in models for own in find_routers(m).values()} == set(MIXINGS)


@pytest.mark.parametrize("family", [own if own in USUAL else extra(own) for own in FAMILIES])
def test_replay_uses_the_given_experts_with_the_familys_own_weights(family, monkeypatch):
    model, oracle = decoder(family, **FAMILIES[family]), decoder(family, **FAMILIES[family])
    routers = list(find_routers(model).values())
    with recording(routers) as chosen:
        free, own = run(model)
    assert torch.equal(torch.stack(chosen, 1), own)
    checkpoint_blocks(blocks(model))
    (replay := Replay(model)).use(own.flip(2).short())
    assert relative_error(run(model)[0], free) < 1e-5 and replay.counts().tolist() == [0, 24]

    routes = own.clone()
    routes[:6, -1], routes[-4:] = (own[:6, -1] + 1) % 8, -1
    replay.use(routes.short())
    found, used = run(model)
    assert torch.equal(used[:20, : len(routers)], routes[:20])
    assert torch.equal(used[:, len(routers) :].flip(1), used[:, : len(routers)])  # Recomputed.
    assert replay.counts().tolist() == [6, 20]

    # The family's own code, whose choice among all the experts is rigged.
    topk, rigged = torch.topk, iter(used.unbind(1))

    def choose(scores, *args, **kwargs):
        if scores.shape != (24, 8):
            return topk(scores, *args, **kwargs)
        return scores.gather(1, experts := next(rigged)), experts

    with monkeypatch.context() as patch:
        patch.setattr(torch, "topk", choose)
        expected = run(oracle)[0]
    names = [name for name in expected if ".gate.weight" in name or ".router." in name]
    assert relative_error(found, expected) < 1e-5 < relative_error(found, free)
    assert relative_error(*({n: part[n] for n in names} for part in (found, expected))) < 1e-4
    replay.use(None)
    assert relative_error(run(model)[0], free) < 1e-5 and replay.counts().tolist() == [0, 0]


def test_what_cannot_be_replayed_is_refused():
    with pytest.raises(UserError, match="no experts. Unset actor.replay_routing"):
        Replay(decoder("llama"))
    with pytest.raises(UserError, match="phimoe can't be replayed. Unset actor.replay_routing"):
        Replay(decoder("phimoe"))
    Replay(model := decoder("mixtral")).use(torch.zeros(1, 3, 2, dtype=torch.int16))
    with pytest.raises(TrainingError, match="don't fit"):
        run(model)


@pytest.mark.parametrize("backend", [extra("aot_eager"), extra("inductor")])
def test_replayed_layers_compile_whole_and_once(backend, monkeypatch):
    models = [decoder("mixtral", experts_implementation="batched_mm") for _ in range(2)]
    replays, counter = [Replay(model) for model in models], CompileCounterWithBackend(backend)
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    checkpoint_blocks(blocks(models[1]))
    compile_blocks(blocks(models[1]))
    for tokens in (24, 38, 50):
        routes, found = torch.rand(tokens, 3, 8).topk(2).indices.short(), []
        routes[::5] = -1
        for model, replay in zip(models, replays, strict=True):
            replay.use(routes)
            model.zero_grad()
            with torch.compiler.set_stance("default"):
                output = model(input_ids=torch.arange(tokens)[None], use_cache=False)
                output.last_hidden_state[..., 0].sum().backward()
            found.append(gradients(model))
        assert relative_error(*found) < 1e-5
        assert replays[0].counts().tolist() == replays[1].counts().tolist() != [0, 0]
    assert counter.frame_count <= 2  # The first attempt is begun again, to fix a norm's epsilon.
