"""TRL samples, scores and computes its loss; rlvlm must get the same from its completions."""

import pytest
import torch
from datasets import Dataset

from rlvlm.algorithm.updates import add_advantages, add_loss_weights
from rlvlm.batch import collate, set_tokens
from rlvlm.episode import Episode, Segment
from tests.engines import RecordingFsdp, prompt_groups, training_setup
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import image_row

pytestmark = pytest.mark.slow

N, MAX_TOKENS = 3, 10
ROWS = [image_row(0), image_row(1, (32, 64))]
REWARDS = [0.0, 1.0, 0.3, 0.9, 0.2, 0.25]
EPS = "algorithm.kwargs.eps=1e-4"  # TRL's, in the advantage.
# Our overrides, and TRL's arguments for the same recipe.
CASES = {
    "grpo": (["algorithm=grpo", EPS], {"loss_type": "dapo", "beta": 0.04}),
    "grpo per sequence": (
        ["algorithm.aggregation=sequence_mean", EPS],
        {"loss_type": "grpo", "beta": 0.04},
    ),
    "dapo": (
        ["algorithm=dapo", "algorithm.overlong_share=0", EPS],
        {"loss_type": "dapo", "epsilon_high": 0.28},
    ),
    "dr_grpo": (["algorithm=dr_grpo"], {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        ["algorithm=gspo", EPS],
        {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 3e-4,
            "epsilon_high": 4e-4,
        },
    ),
    "cispo": (["algorithm=cispo", EPS], {"loss_type": "cispo", "epsilon_high": 5.0}),
    "sapo": (["algorithm=sapo", EPS], {"loss_type": "sapo"}),
    "rloo": (["algorithm=rloo"], {}),
    "entropy bonus": (
        ["algorithm.kl_coef=0", "algorithm.entropy_coef=0.05", EPS],
        {"loss_type": "dapo", "entropy_coef": 0.05},
    ),
    "rollout correction": (["algorithm=grpo", EPS], {"loss_type": "dapo", "beta": 0.04}),
}


def trl_trainer(path, folder, case):
    oracle, arguments = Oracle(path), {"beta": 0.0} | CASES[case][1]
    oracle.processor.tokenizer.padding_side = "left"  # As TRL requires.
    import trl  # Here, since it takes seconds.

    kinds = (trl.RLOOTrainer, trl.RLOOConfig)
    if case != "rloo":
        kinds = (trl.GRPOTrainer, trl.GRPOConfig)
        arguments["use_bias_correction_kl"] = False
    config = kinds[1](
        str(folder),
        use_cpu=True,
        bf16=False,
        report_to=[],
        gradient_checkpointing=False,
        per_device_train_batch_size=N * len(ROWS),
        num_generations=N,
        max_completion_length=MAX_TOKENS,
        generation_kwargs={"suppress_tokens": oracle.banned},
        **arguments,
    )
    trainer = kinds[0](
        oracle.model,
        lambda completions, **columns: REWARDS,
        config,
        Dataset.from_list([{"prompt": "unused"}] * 2),
        processing_class=oracle.processor,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


@pytest.mark.extra
@pytest.mark.parametrize("off_policy", [False, True], ids=["on-policy", "off-policy"])
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_trls(tiny, one_rank, tmp_path, case, off_policy):
    trainer = trl_trainer(tiny("qwen3_vl"), tmp_path, case)
    chats = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "images": row["images"]}
        for row in ROWS
        for _ in range(N)
    ]
    inputs = trainer._generate_and_score_completions(chats)
    # Random models seldom end, so cut the completions to different lengths.
    mask = torch.arange(MAX_TOKENS) < torch.tensor([10, 1, 4, 7, 2, 9])[:, None]
    mask &= inputs["completion_mask"].bool()
    inputs |= {"completion_mask": mask.long(), "num_items_in_batch": mask.sum()}

    correction = "token" if case == "rollout correction" else "none"
    overrides = [*CASES[case][0], f"algorithm.rollout_correction={correction}"]
    engine = RecordingFsdp(training_setup(tiny("qwen3_vl"), *overrides))
    engine.policy.distribution.banned = torch.zeros(0, dtype=torch.long)
    groups = prompt_groups(engine.spec, ROWS)
    for index, ids in enumerate(inputs["completion_ids"]):
        turn = Segment(ids[mask[index]].numpy(), sampled=True)
        groups[index // N].episodes.append(Episode([turn], reward=REWARDS[index]))
    batch = collate(groups)
    current = torch.zeros(mask.shape).masked_scatter(mask, engine.log_probs(batch))
    torch.manual_seed(0)

    def nearby(ours, theirs, spread):
        inputs[theirs] = current + spread * torch.randn(mask.shape)
        set_tokens(batch, ours, inputs[theirs][mask])

    nearby("ref_log_probs", "ref_per_token_logps", 0.5)
    nearby("rollout_log_probs", "sampling_per_token_logps", 0.7)
    if off_policy:
        nearby("old_log_probs", "old_per_token_logps", 1.5 if case == "cispo" else 0.3)
    inputs["old_logps"] = (inputs.get("old_per_token_logps", current) * mask).sum(1)
    if correction == "token":
        trainer.use_vllm = trainer.vllm_importance_sampling_correction = True
        trainer.vllm_importance_sampling_mode = "token_truncate"
        trainer.vllm_importance_sampling_clip_max = 2.0

    loss = trainer._compute_loss(trainer.model, inputs)
    loss.backward()
    algorithm = engine.setup.algorithm
    batch = add_advantages(batch, algorithm, MAX_TOKENS)
    totals = engine.update(add_loss_weights(batch, algorithm.aggregation, MAX_TOKENS), lr=0.0)
    assert totals["loss"] == pytest.approx(loss.item(), rel=1e-5, abs=1e-6)
    assert relative_error(engine.gradients(), gradients(trainer.model)) < 1e-5
    assert (totals["clipped"] > 0) == (off_policy and case != "sapo")
