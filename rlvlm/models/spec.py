"""Everything about a model but its weights: config, processor, adapter and special tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
import transformers

from rlvlm.errors import BadRow, UserError
from rlvlm.models.adapters import adapter_for
from rlvlm.models.ends import SharedEnds, as_ids, stated_ends, template_end
from rlvlm.models.loading.folder import ModelFolder, ModelSource
from rlvlm.models.loading.starting_files import PROCESSOR_FILES, TOKENIZER_FILES, Files, read_files
from rlvlm.models.loading.stored import stores_a_head, take_quantisation
from rlvlm.settings import ModelSettings

#: The keys of `model.processor` that choose its class, and are no option of that class.
LOADER_OPTIONS = ("use_fast", "backend")


@contextmanager
def named_as(group: str) -> Iterator[None]:
    """For another model than the policy: errors name the keys of that group of settings."""
    try:
        yield
    except UserError as error:
        text = str(error).replace("model.path", f"{group}.path")
        text = text.replace("model.processor", f"{group}.processor")
        if isinstance(error, BadRow):  # The row may suit the policy, so say whom it doesn't.
            raise BadRow(f"for the {group}, {text}") from error
        raise UserError(text) from error


class ModelSpec:
    def __init__(self, settings: ModelSettings) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.settings, self.source = settings, ModelSource(settings)
        self.path = self.source.given.path
        self._trust = {"trust_remote_code": settings.trust_remote_code}
        self.config = self._load(transformers.AutoConfig, self.source.base)
        self._settle_tying()
        self.quantisation = take_quantisation(self.source.base, self.config)
        self.model_class = self._find_model_class()
        self.processor = self._load_processor()
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.adapter = adapter_for(self.config, self.processor)
        if self.processor is not None:
            if "size" in settings.processor:  # Qwen's image processor edits the one that it gets.
                self.tokenizer.init_kwargs["size"] = deepcopy(settings.processor["size"])
            self._refuse_unknown_processor_keys()
            self._choose_chat_template()
            self.adapter.settle_processor()

    @cached_property
    def peft(self) -> Any:
        """The PeftWeights that the run starts from, or None."""
        if not self.source.peft:
            return None
        from rlvlm.models.loading.peft_folder import (
            PeftWeights,  # Only these runs wait for peft's import.
        )

        return PeftWeights(self.source.peft, self.skeleton)

    @cached_property
    def skeleton(self) -> Any:
        """The model on the meta device, for its weights' names and for computing position ids."""
        with self._loading(self.source.base), torch.device("meta"):
            return self.model_class.from_config(self.config, **self._trust)

    @cached_property
    def generation_config(self) -> Any:
        for folder in filter(None, (self.source.peft, self.source.base)):
            if folder.file("generation_config.json"):
                return self._load(transformers.GenerationConfig, folder)
        return transformers.GenerationConfig.from_model_config(self.config)

    @property
    def context_length(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2**31

    @cached_property
    def stated_end_ids(self) -> set[int]:
        return stated_ends(self.generation_config, self.config, self.tokenizer)

    @cached_property
    def turn_end(self) -> int | None:
        """The token that the chat template ends an assistant's turn with, if there is one."""
        return template_end(self.tokenizer, self.stated_end_ids)

    @cached_property
    def end_ids(self) -> list[int]:
        """The ids at which sampling stops."""
        ends = {*self.stated_end_ids, self.turn_end}
        return sorted(token for token in ends if token is not None)

    @cached_property
    def starting_files(self) -> Files:
        """The files other than weights that the model was loaded from."""
        base, peft = self.source.base, self.source.peft
        files = read_files(base, ["config.json", "generation_config.json"])
        if peft:
            files |= read_files(peft, ["generation_config.json"])
        words, pictures = self._processor_folders()
        files |= read_files(words if words is pictures else base, PROCESSOR_FILES)
        vocabularies = self.tokenizer.vocab_files_names.values()
        files |= read_files(words, [*TOKENIZER_FILES, *vocabularies])
        if "tokenizer.json" not in files:  # Beside that, it would win and ignore the chat template.
            files |= read_files(words, ["tekken.json"])
        return files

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
        known -= set(self.adapter.suppressed_ids(self.generation_config))
        return [token for token in range(size) if token not in known]

    def ends_shared_with(self, teacher: "ModelSpec") -> SharedEnds | None:
        """None if the files leave no doubt that both models end a turn with the same token."""
        ours, theirs = (
            (spec.end_ids, spec.tokenizer.eos_token_id, spec.turn_end) for spec in (self, teacher)
        )
        # A base model's files list its own end first, and still do once it has learnt another.
        firsts = [as_ids(spec.generation_config.eos_token_id)[:1] for spec in (self, teacher)]
        if ours == theirs and (len(self.end_ids) == 1 or firsts == [[self.turn_end]] * 2):
            return None
        # An end such as GLM's `<|observation|>` says that a result follows, and stays as it is.
        of_calls = {
            token
            for token in {*self.end_ids} & {*teacher.end_ids} - {self.turn_end, teacher.turn_end}
            if teacher.tokenizer.decode([token]) in str(teacher.tokenizer.chat_template)
        }
        students, other = (tuple(sorted({*spec.end_ids} - of_calls)) for spec in (self, teacher))
        if not other:
            return None
        return SharedEnds(
            students, other, other[0] if teacher.turn_end is None else teacher.turn_end
        )

    def decode(self, ids: list[int]) -> str:
        """A completion's text. It keeps special tokens such as `<think>`, which rewards read."""
        hidden = {*self.end_ids, self.tokenizer.pad_token_id}
        return self.tokenizer.decode([token for token in ids if token not in hidden])

    def end_text(self, ids: list[int]) -> str:
        """A completion's end token, if it has one. `decode` hides it, but it may close a call."""
        return self.tokenizer.decode([token for token in ids[-1:] if token in self.end_ids])

    def _settle_tying(self) -> None:
        """A config from before transformers 5 says only in its text part that the head is apart.

        The outer default may then tie it, as Mistral 3's and InternVL's do, so the files decide.
        """
        key, text = "tie_word_embeddings", self.config.get_text_config()
        if getattr(self.config, key, False) and not getattr(text, key, True):
            stated = key in self.source.base.read_json("config.json")
            self.config.tie_word_embeddings = stated or not self._stores_a_head()

    def _stores_a_head(self) -> bool:
        return stores_a_head(self.source.base)

    def _load(self, loader: Any, folder: ModelFolder, **kwargs: Any) -> Any:
        with self._loading(folder):
            options = {"revision": folder.revision} | self._trust | kwargs
            return loader.from_pretrained(folder.path, **options)

    @contextmanager
    def _loading(self, folder: ModelFolder) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers, tokenizers and the Hub share no narrower class.
            cause = " ".join(str(error).split("\n\n")[0].split())[:400]
            if "trust_remote_code" in str(error):
                cause = "it comes with its own code. To run that, set model.trust_remote_code=true"
            raise folder.error(f"can't be loaded: {cause}") from error

    def _processor_folders(self) -> tuple[ModelFolder, ModelFolder]:
        """The tokenizer's and the image processor's. An adapter was trained with those it has."""
        base, peft = self.source.base, self.source.peft
        if not peft:
            return base, base
        has_images = peft.file("processor_config.json") or peft.file("preprocessor_config.json")
        return peft if peft.file("tokenizer_config.json") else base, peft if has_images else base

    def _load_processor(self) -> Any:
        base, peft, options = self.source.base, self.source.peft, deepcopy(self.settings.processor)
        words, pictures = self._processor_folders()
        sees = self.model_class is transformers.AutoModelForImageTextToText
        if not (sees or hasattr(self.config, "vision_config")):
            return self._load_tokenizer(words, options)
        if words is pictures:
            return self._load(transformers.AutoProcessor, words, **options)
        processor = self._load(transformers.AutoProcessor, base, **options)
        if words is peft:
            processor.tokenizer = self._load_tokenizer(words, options)
        else:
            processor.image_processor = self._load(
                transformers.AutoImageProcessor, pictures, **options
            )
        return processor

    def _load_tokenizer(self, folder: ModelFolder, options: dict[str, Any]) -> Any:
        """Where mistral-common is installed, a Mistral model would get one with no template."""
        return self._load(transformers.AutoTokenizer, folder, **{"mistral_format": False} | options)

    def _choose_chat_template(self) -> None:
        """Puts it on the processor and the tokenizer, since either may render a row."""
        base, peft = self.source.base, self.source.peft
        adapters = peft and peft.chat_template()
        if adapters and adapters == base.read_json("tokenizer_config.json").get("chat_template"):
            adapters = None  # Only a copy of the tokenizer's, and the processor's comes first.
        stored = self.processor.chat_template or self.tokenizer.chat_template
        if template := self.settings.chat_template or adapters or stored or base.chat_template():
            self.processor.chat_template = self.tokenizer.chat_template = template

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
        known = set(LOADER_OPTIONS)
        for part in (self.processor, self.tokenizer, *parts):
            known |= {*dir(part), *getattr(getattr(part, "valid_kwargs", 0), "__annotations__", ())}
        if unknown := sorted(self.settings.processor.keys() - known):
            name = type(self.processor).__name__
            raise UserError(f"model.processor.{unknown[0]} is not an option of {name}.")
