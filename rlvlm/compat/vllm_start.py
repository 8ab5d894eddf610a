"""vLLM 0.32 spends most of a small model's start on what only a server needs."""

from vllm.model_executor.models import registry
from vllm.renderers.base import BaseRenderer
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

# It would import itself in a new process to look at the model's class, and so keep CUDA out of
# this one. Here the model is loaded in this process anyway, or in ones that are spawned.
registry._run_in_subprocess = lambda function: function()
# It would render a chat, which is never asked of it, and process made-up media of the largest size.
BaseRenderer.warmup = BaseRenderer.warmup_mm = lambda *args: None
# transformers copies the tokenizer a dozen times to load a processor. This one can be shared.
ThreadSafeHFTokenizerMixin.__deepcopy__ = lambda tokenizer, memo: tokenizer
