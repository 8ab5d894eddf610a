"""Everything about a model but its weights: config, processor, adapter and special tokens."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from rlvlm.errors import UserError
from rlvlm.models.adapters import ADAPTERS, Adapter
from rlvlm.settings import ModelSettings


class ModelSpec:
    def __init__(self, settings: ModelSettings) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.settings = settings
        self.path = str(Path(str(settings.path)).expanduser())
        self._trust = {"trust_remote_code": settings.trust_remote_code}
        self.config = self._load(transformers.AutoConfig)
        self.model_class = self._find_model_class()
        sees = self.model_class is transformers.AutoModelForImageTextToText
        sees = sees or hasattr(self.config, "vision_config")
        loader = transformers.AutoProcessor if sees else transformers.AutoTokenizer
        self.processor = self._load(loader, **settings.processor)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self._refuse_unknown_processor_keys()
        self.adapter = ADAPTERS.get(self.config.model_type, Adapter)(self.config, self.processor)

    def load_model(self, dtype: torch.dtype, **kwargs: Any) -> Any:
        """Loads on the CPU, in eval mode, since dropout would make actor and rollout differ."""
        model, info = self._load(self.model_class, dtype=dtype, output_loading_info=True, **kwargs)
        if missing := sorted(info["missing_keys"]):
            raise UserError(
                f"model.path={self.path} lacks {len(missing)} weights, such as {missing[0]}."
            )
        self.adapter.correct(model)
        return model.eval()

    @cached_property
    def skeleton(self) -> Any:
        """The model on the meta device, for its weights' names and for computing position ids."""
        with torch.device("meta"):
            return self.model_class.from_config(self.config, **self._trust)

    @cached_property
    def generation_config(self) -> Any:
        with suppress(OSError):
            return transformers.GenerationConfig.from_pretrained(self.path)
        return transformers.GenerationConfig.from_model_config(self.config)

    @property
    def context_length(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2**31

    @cached_property
    def end_ids(self) -> list[int]:
        ids = self.generation_config.eos_token_id
        ids = [*(ids if isinstance(ids, list) else [ids]), self.tokenizer.eos_token_id]
        return sorted({token for token in ids if token is not None})

    @cached_property
    def media_ids(self) -> list[int]:
        """The placeholders that the tower's features replace."""
        names = ("image_token_id", "video_token_id", "audio_token_id")
        ids = [getattr(self.config, name, None) for name in names]
        return sorted({token for token in ids if token is not None})

    @property
    def filler_id(self) -> int:
        """The id to pad with, which may be any id that is not a media placeholder."""
        return min(set(range(len(self.media_ids) + 1)) - set(self.media_ids))

    @cached_property
    def banned_ids(self) -> list[int]:
        """Ids never sampled: placeholders, which would lack media, and ids the tokenizer lacks."""
        size = self.config.get_text_config().vocab_size
        known = set(self.tokenizer.get_vocab().values()) - set(self.media_ids)
        return [token for token in range(size) if token not in known]

    def decode(self, ids: list[int]) -> str:
        """A completion's text, as verl and TRL give it to rewards."""
        ended = ids and ids[-1] in self.end_ids
        return self.tokenizer.decode(ids[:-1] if ended else ids, skip_special_tokens=True)

    def _load(self, loader: Any, **kwargs: Any) -> Any:
        try:
            return loader.from_pretrained(self.path, **self._trust, **kwargs)
        except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
            cause = str(error).strip().split("\n")[0]
            if "trust_remote_code" in str(error):
                cause = "it comes with its own code. To run that, set model.trust_remote_code=true"
            elif loader is transformers.AutoConfig and not Path(self.path).exists():
                cause = f"it is neither a folder nor a Hub model that can be reached ({cause})"
            raise UserError(f"model.path={self.path} can't be loaded: {cause}") from error

    def _find_model_class(self) -> Any:
        remote = getattr(self.config, "auto_map", {})
        for loader in (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM):
            fits = type(self.config) in loader._model_mapping or loader.__name__ in remote
            if fits and not self.config.is_encoder_decoder:
                return loader
        raise UserError(
            f"model.path={self.path} is a {self.config.model_type} model, "
            "not a decoder-only language or vision-language model."
        )

    def _refuse_unknown_processor_keys(self) -> None:
        """`from_pretrained` would silently ignore a misspelt key of `model.processor`."""
        parts = [getattr(self.processor, f"{kind}_processor", None) for kind in ("image", "video")]
        known = {"use_fast", "backend"}
        for part in (self.processor, self.tokenizer, *parts):
            known |= {*dir(part), *getattr(getattr(part, "valid_kwargs", 0), "__annotations__", ())}
        if unknown := sorted(self.settings.processor.keys() - known):
            name = type(self.processor).__name__
            raise UserError(f"model.processor.{unknown[0]} is not an option of {name}.")
