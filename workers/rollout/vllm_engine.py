"""Samples with vLLM. Its prefix cache shares a prompt among samples, and an episode among turns."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from rlvlm.compat.vllm_features import enlarge_encoder_cache, prefix_media_names
from rlvlm.episode import Episode, Record, Segment
from rlvlm.errors import TrainingError, UserError
from rlvlm.models.forward.head import BANNED_LOGIT
from rlvlm.models.forward.routing import find_routers
from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import feature_width, key_width, ngram_tables
from rlvlm.settings import Sampling
from rlvlm.workers.rollout.engine import (
    CPU_BLOCK,
    FeatureKey,
    Finished,
    Request,
    RolloutEngine,
    RolloutSetup,
)
from rlvlm.workers.rollout.sizes import RolloutSizes, kept_by_vllm
from rlvlm.workers.rollout.vllm_inputs import engine_input, input_arguments
from rlvlm.workers.runtime.hardware import local_device
from rlvlm.workers.runtime.rendezvous import Member
from rlvlm.workers.sync.buckets import Bucket
from rlvlm.workers.sync.kept import EVERYTHING, SyncPlan

# vLLM's name for each part that can sleep.
TAGS = {"weights": "weights", "cache": "kv_cache"}
#: The host memory for processed media, in a run with episodes of several turns.
PROCESSED_GB = 4
#: The least that vLLM 0.32 computes in one step by default.
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 4096, 8192


def needs_older_runner(spec: ModelSpec) -> bool:
    """vLLM 0.32's newer runner can bias at most 1,024 ids."""
    needs = len(spec.banned_ids) > 1024 or spec.adapter.needs_older_runner
    if needs and spec.adapter.needs_newer_runner:
        raise UserError(
            f"vLLM can ban 1,024 ids of this family, and model.path={spec.path} has "
            f"{len(spec.banned_ids):,} that its tokenizer lacks. Use rollout=transformers."
        )
    return needs


def _outgrows_vllms_guess(spec: ModelSpec, setup: RolloutSetup) -> bool:
    """Whether an image or a video may have more tokens than the largest that vLLM expects.

    It expects a video of 14 frames for Qwen2-VL and 32 for Gemma 4, and images that were resized.
    """
    if setup.media_limits.get("video"):
        return True
    images = getattr(spec.processor, "image_processor", None)
    return bool(setup.media_limits.get("image")) and not getattr(images, "do_resize", True)


def _cpu_cache_bytes(spec: ModelSpec, setup: RolloutSetup, longest: int) -> int:
    """Up to 512 MiB, but room for two of the longest sequences. vLLM fills it all with zeros."""
    text, wanted = spec.config.get_text_config(), 2**29
    layers = 2 * text.num_hidden_layers * setup.dtype.itemsize
    per_token = layers * text.hidden_size
    kinds = set(getattr(text, "layer_types", None) or ())
    if spec.adapter.tested and kinds <= {"full_attention"}:  # Then a token's size is plain to see.
        per_token = layers * key_width(text)
        wanted = min(max(setup.open_tokens * per_token, 2**27), wanted)
    return max(wanted, 2 * longest * per_token)


class _Running(NamedTuple):
    request: Request
    #: The weights' version when the request was submitted. None of its tokens is older.
    version: int
    #: For each segment whose features are wanted, its items' names in the encoder cache.
    media_names: dict[int, list[str]]


def _media_names(prompt: dict[str, Any], request: Request, prefix: str) -> dict[int, list[str]]:
    ends, names = np.cumsum([len(segment.ids) for segment in request.context]), defaultdict(list)
    items = [
        (span.offset, name)
        for kind, spans in prompt.get("mm_placeholders", {}).items()
        for span, name in zip(spans, prompt["mm_hashes"][kind], strict=True)
    ]
    for offset, name in sorted(items):
        names[int(ends.searchsorted(offset, "right"))].append(prefix + name)
    return {place: names[place] for place in request.features_of if names[place]}


class VllmEngine(RolloutEngine):
    """One per process. It starts with empty weights and takes them all from the first sync."""

    def __init__(self, setup: RolloutSetup) -> None:
        super().__init__(setup)
        on_cpu = local_device().type == "cpu"
        # vLLM runs in this process: weights take no second hop, and requests batch reproducibly.
        if os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0") != "0":
            raise UserError("The weight sync needs VLLM_ENABLE_V1_MULTIPROCESSING unset, or 0.")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        if needs_older_runner(self.spec):
            os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        if on_cpu:
            os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Compiling needs a C++ compiler.
            if setup.rollout.tensor_parallel > 1:  # Binding needs a NUMA node for each rank.
                os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        from vllm import LLM

        import rlvlm.compat.vllm_start  # noqa: F401
        from rlvlm.compat.vllm import LOAD_FORMAT
        from rlvlm.workers.rollout.vllm_folder import model_folder
        from rlvlm.workers.sync import vllm_transfer

        chosen = self._defaults(setup, on_cpu) | setup.rollout.engine_kwargs
        fixed = {
            # vLLM reads the config and the processor from here, so it has exactly the actor's.
            "model": str(model_folder(self.spec, setup.dtype, chosen.get("limit_mm_per_prompt"))),
            "dtype": setup.dtype,
            "load_format": LOAD_FORMAT,
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",  # The default leaves out the temperature.
            "weight_transfer_config": {"backend": vllm_transfer.BACKEND},
            "worker_extension_cls": f"{vllm_transfer.__name__}.WorkerExtension",
            "trust_remote_code": setup.model.trust_remote_code,
            "tensor_parallel_size": setup.rollout.tensor_parallel,
            "pipeline_parallel_size": 1,
            "data_parallel_size": 1,
            "distributed_executor_backend": "mp" if setup.rollout.tensor_parallel > 1 else "uni",
            "enable_sleep_mode": setup.shares_gpu and not on_cpu,
        }
        if options := self.spec.adapter.vllm_processor_options():
            fixed["mm_processor_kwargs"] = options
        if ngram_tables(
            self.spec.skeleton
        ):  # There it outlasts a sleep, and takes no cache's room.
            fixed["engram_config"] = {"cpu_offload": True}
        if setup.keeps_routes:
            from rlvlm.workers.rollout import vllm_routes

            self._routed_layers = list(find_routers(self.spec.skeleton))
            fixed |= vllm_routes.engine_arguments()
        given = setup.rollout.engine_kwargs
        inputs = input_arguments(self.spec)
        taken = sorted(given.keys() & {*fixed, "mm_processor_kwargs"})
        if taken := taken + [key for key in inputs if given.get(key, inputs[key]) != inputs[key]]:
            raise UserError(
                f"rollout.engine_kwargs.{taken[0]} can't be set: vLLM must agree with the actor, "
                "so it follows the model and rollout settings."
            )
        try:
            self.llm = LLM(**chosen | fixed | inputs)
        except (TypeError, ValueError, NotImplementedError) as error:
            replay = " unset actor.replay_routing," * setup.keeps_routes
            raise UserError(
                f"vLLM can't start: {error}\n"
                f"Change rollout.engine_kwargs,{replay} or use rollout=transformers."
            ) from error
        self.llm.init_weight_transfer_engine({"init_info": {"model": setup.model}})
        if setup.shares_gpu:
            self.llm.collective_rpc("prepare_for_sleep")
        if setup.feature_cache_bytes and setup.media_limits.get("image"):
            self.llm.collective_rpc("keep_features_on_host")
            token_bytes = feature_width(self.spec.config) * setup.dtype.itemsize
            enlarge_encoder_cache(self.llm, setup.feature_cache_bytes // token_bytes)
        self._held, self._syncs, self._sleeps = set(TAGS), 0, setup.shares_gpu
        self._tower_is_frozen = setup.model.freeze_vision

    def _defaults(self, setup: RolloutSetup, on_cpu: bool) -> dict[str, Any]:
        longest = min(setup.longest, self.spec.context_length)
        defaults: dict[str, Any] = {"max_model_len": longest, "enable_prefix_caching": True}
        if setup.runs_ahead:  # For urgent requests. The others still go in their order of arrival.
            defaults["scheduling_policy"] = "priority"
        if self.spec.adapter.modalities():
            # Only an episode's turns bring an image again. Otherwise this cache would just grow.
            cache_gb = PROCESSED_GB if setup.multi_turn else 0
            if self.spec.adapter.feeds_vllm_tensors:
                cache_gb = 0
            defaults |= {"limit_mm_per_prompt": setup.media_limits}
            defaults |= {"mm_processor_cache_gb": cache_gb}
            usual = CPU_STEP_TOKENS if on_cpu else GPU_STEP_TOKENS
            if longest > usual and _outgrows_vllms_guess(self.spec, setup):
                # vLLM also takes this as the most that its tower encodes at once, and sizes its
                # memory on as many items as fill it. It refuses a larger item.
                defaults["max_num_batched_tokens"] = longest
        if not on_cpu:
            gpu_bytes = torch.cuda.get_device_properties(0).total_memory
            return defaults | {
                "gpu_memory_utilization": setup.gpu_memory_share,
                "max_num_seqs": RolloutSizes.of(self.spec, setup, gpu_bytes).sequences,
            }
        size = _cpu_cache_bytes(self.spec, setup, longest)
        cache = {"kv_cache_memory_bytes": size, "block_size": CPU_BLOCK}
        return defaults | cache | {"enforce_eager": True}

    def hold(self, parts: Collection[str]) -> None:
        if self._held - set(parts):
            self.llm.sleep(level=2)  # The weights are dropped, since a sync comes before their use.
            self._held = set()
        if waking := set(parts) - self._held:
            self.llm.wake_up([TAGS[part] for part in waking])
            self._held |= waking

    def connect(self, member: Member) -> None:
        self.llm.init_weight_transfer_engine({"init_info": {"member": member}})

    def begin_sync(self, version: int, plan: SyncPlan = EVERYTHING) -> None:
        super().begin_sync(version, plan)
        self._syncs += 1
        if plan.is_first:
            kept = kept_by_vllm(self.spec, plan, self._sleeps)
            self.llm.init_weight_transfer_engine({"init_info": {"kept": kept}})
        self.llm.start_weight_update()

    def _load(self, buckets: Sequence[Bucket]) -> None:
        self.llm.update_weights({"update_info": {"buckets": buckets}})

    def finish_sync(self) -> None:
        self.llm.finish_weight_update()
        super().finish_sync()
        # The prefix cache and the encoder cache both hold what the old weights computed. Running
        # requests still need those entries, so new requests get other cache keys: a new
        # `cache_salt` in `submit`, and a new media prefix unless the tower is frozen.
        prefix_media_names(self.llm, self._media_prefix)
        if self.running:
            return
        if not self.llm.reset_prefix_cache():
            raise TrainingError("vLLM kept its prefix cache through a weight sync.")
        self.llm.llm_engine.reset_encoder_cache()

    @property
    def _media_prefix(self) -> str:
        return "" if self._tower_is_frozen else f"{self._syncs}:"

    def submit(self, request: Request) -> None:
        prompt = engine_input(self.llm, self.spec, request.context)
        parameters = self._parameters(request.sampling, request.seed)
        if self._keeps_routes:
            length = len(prompt["prompt_token_ids"])
            start = min(request.routes_from, length) if request.for_training else length
            parameters.routed_experts_prompt_start = start
        names = _media_names(prompt, request, self._media_prefix)
        if names:
            self.llm.collective_rpc("want_features", args=([*chain(*names.values())],))
        salted = prompt | {"cache_salt": str(self._syncs)}
        priority = -1 if request.urgent else 0
        self.llm.llm_engine.add_request(str(request.id), salted, parameters, priority=priority)
        first, *earlier = (Segment(segment.ids) for segment in request.context)  # Without media.
        bare = replace(request, prompt=first, earlier=earlier)
        self.running[request.id] = _Running(bare, self.version, names)

    def step(self) -> Finished:
        outputs = [output for output in self.llm.llm_engine.step() if output.finished]
        return {int(output.request_id): self._episodes(output) for output in outputs}

    def abort(self, ids: Collection[int]) -> None:
        aborted = {key: self.running.pop(key) for key in ids if key in self.running}
        self.llm.llm_engine.abort_request([*map(str, aborted)])
        for running in aborted.values():
            self._take_features(running)

    def _episodes(self, output: Any) -> list[Episode]:
        request, version, _ = running = self.running.pop(int(output.request_id))
        features = self._take_features(running)
        expected = [token for segment in request.context for token in segment.ids.tolist()]
        if not self.spec.adapter.same_prompt(output.prompt_token_ids, expected):
            cause = (
                f"vLLM and the actor expand the media of row {request.row} differently "
                f"({len(output.prompt_token_ids)} and {len(expected)} tokens). "
                "Use rollout=transformers for this model."
            )
            if request.earlier:  # An observation's media, which loses only this episode.
                return [Episode([], record=Record(failure=f"the next turn: {cause}"))]
            raise TrainingError(cause)
        episodes = []
        for sample in output.outputs:
            ids, truncated = list(sample.token_ids), sample.finish_reason == "length"
            log_probs = [top[i].logprob for i, top in zip(ids, sample.logprobs, strict=True)]
            episodes.append(self._episode(ids, truncated, rollout_log_probs=log_probs))
            episodes[-1].segments[0].version = version
        self._features |= features
        if self._wants_routes(request):
            self._add_routes(request, episodes, map(self._experts, output.outputs))
        return episodes

    def _take_features(self, running: _Running) -> dict[FeatureKey, np.ndarray]:
        features, request = {}, running.request
        for place, names in running.media_names.items():
            parts = self.llm.collective_rpc("take_features", args=(names,))[0]
            placeholders = np.isin(request.context[place].ids, self.spec.media_ids).sum()
            if all(part is not None for part in parts) and sum(map(len, parts)) == placeholders:
                features[request.id, place] = np.concatenate(parts)
        return features

    def _experts(self, sample: Any) -> np.ndarray:
        """vLLM has a column for each layer, and leaves zeros where a layer reports nothing."""
        if sample.routed_experts is not None:
            experts = sample.routed_experts[:, self._routed_layers]
            if not (experts[..., :1] == experts[..., 1:2]).any():
                return experts
        raise TrainingError(
            "vLLM did not report the experts of every layer. "
            "Use rollout=transformers, or unset actor.replay_routing."
        )

    def _parameters(self, sampling: Sampling, seed: int) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        return SamplingParams(
            n=sampling.n,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            stop=sampling.stop_strings,
            max_tokens=sampling.max_tokens,
            ignore_eos=sampling.ignore_eos,
            stop_token_ids=[] if sampling.ignore_eos else list(self.spec.end_ids),
            logit_bias=dict.fromkeys(self.spec.banned_ids, BANNED_LOGIT) or None,
            seed=seed,
            logprobs=0,
            detokenize=bool(sampling.stop_strings),
            skip_special_tokens=False,  # A stop string may be one, or hold one.
            spaces_between_special_tokens=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
