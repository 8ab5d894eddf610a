"""Turns a row into tokens and pixels, once, for every worker group."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_64_digest

from rlvlm.chat.escaping import SEAM, Escaper
from rlvlm.chat.lengths import Lengths
from rlvlm.chat.resizing import resized_frame, resized_image
from rlvlm.chat.template import ChatTemplate
from rlvlm.chat.tool_turns import text_part
from rlvlm.data.cells import stored_size
from rlvlm.data.media.loading import Media, fitted_media, images_one_by_one
from rlvlm.data.messages import REASONING
from rlvlm.data.rows import Options, Row
from rlvlm.env.catalogue import Catalogue
from rlvlm.episode import Group, Segment
from rlvlm.errors import BadRow
from rlvlm.models.forward.pictures import find_pictures, per_token
from rlvlm.models.spec import ModelSpec, named_as
from rlvlm.settings.data import DataSettings


class TooLong(BadRow):
    """A prompt has too many tokens."""


@dataclass
class PromptEncoder:
    spec: ModelSpec
    settings: DataSettings
    max_tokens: int = 0
    dtype: torch.dtype = torch.float32
    catalogue: Catalogue | None = None
    #: With one, each prompt and observation gets a copy `for_teacher`.
    teacher: "PromptEncoder | None" = None
    supervised: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.teacher:
            self.teacher.dtype = self.dtype
        self.markers = sorted(self.spec.adapter.reserved_tokens())
        self.template = ChatTemplate(self.spec, self.settings, self.catalogue, self.supervised)
        self.lengths = Lengths(self.spec.tokenizer)
        self.escaper = Escaper(self.spec, self.markers)

    def encode(self, row: Row) -> Group:
        """The row's group, with no episodes yet."""
        return self._for_an_agent(row) if self.goes_to_an_agent(row) else self._as_prompt(row)

    def goes_to_an_agent(self, row: Row) -> bool:
        has_agent = any(kind.is_agent for kind in (self.catalogue or {}).values())
        return has_agent and not row.taught and row.agent_options is None

    def _for_an_agent(self, row: Row) -> Group:
        """The model sees only what the agent sends, so a short prompt stands in for the row's."""
        self.check(row)
        group = self.without_prefill()._as_prompt(_stand_in(row))
        group.prompt.text = ""  # So that no record shows it.
        sizes, as_seen = [], {}
        for image in images_one_by_one(row, self.settings):  # They may be a whole book's pages.
            sizes.append(image.size)
            if image.size not in as_seen:
                as_seen[image.size] = self._size_as_seen(_stand_in(row, image), image)
        if sizes:
            seen = [as_seen[size] for size in sizes] if all(as_seen.values()) else None
            group.columns |= {"image_sizes": sizes, "model_image_sizes": seen}
        return replace(group, image_paths=_image_paths(row), messages=row.messages)

    def _size_as_seen(self, row: Row, image: Image.Image) -> tuple[int, int] | None:
        """After the processor's resize, if the model takes it. It is the row's only image."""
        if "image" not in self.spec.adapter.modalities():
            return None
        try:
            media = self.resized(Media([image], []), row)
            inputs = self.segment(self.template.render(row)[0], media).media
        except BadRow:  # The agent may send only crops of it.
            return None
        sizes = self.spec.adapter.image_sizes([media.images[0].size], inputs)
        return sizes[0] if sizes else None

    def _as_prompt(self, row: Row) -> Group:
        self._check_prompt(row)
        fits = [self.fitted]
        if self.teacher:
            with named_as("teacher"):
                self.teacher._check_prompt(row)
            fits.append(named_as("teacher")(self.teacher.fitted))
        media = fitted_media(row, self.settings, fits)
        group = self._group(row, media[0])
        if self.teacher:
            with named_as("teacher"):
                teachers = self.teacher._group(row, media[1])
                if teachers.columns.get("completion_prefix") != group.columns.get(
                    "completion_prefix"
                ):
                    raise BadRow("its template starts the reply otherwise. Set model.chat_template")
            group.prompt.for_teacher = teachers.prompt
        return group

    def without_prefill(self) -> "PromptEncoder":
        """A copy that ignores `data.prefill`."""
        encoder = copy(self)
        encoder.template = copy(self.template)
        encoder.settings = encoder.template.settings = replace(self.settings, prefill=None)
        encoder.teacher = self.teacher and self.teacher.without_prefill()
        return encoder

    def _group(self, row: Row, media: Media) -> Group:
        spec, (text, prefix) = self.spec, self.template.render(self.escaped(row))
        if self.lengths.is_far_over(text, self.settings.max_prompt_tokens):
            raise self._too_long(row, len(text))
        sizes = [image.size for image in media.images]
        # The tokenizer adds a start token only where the chat template has written none.
        start = spec.tokenizer.bos_token
        add_start = not (start and text.startswith(start))
        if spec.processor is spec.tokenizer:
            add_start = not spec.tokenizer.chat_template
        media = self.resized(media, row)
        columns = dict(row.columns)
        prompt = self.segment(text, media, add_start)
        if media.images:
            seen = spec.adapter.image_sizes([image.size for image in media.images], prompt.media)
            columns |= {"image_sizes": sizes, "model_image_sizes": seen}
        if prefix:
            columns["completion_prefix"] = prefix.replace(SEAM, "")
        self._check_length(len(prompt.ids))
        self.locate_media(prompt, media)
        paths = _image_paths(row)
        return Group(
            row.index, prompt, row.prompt, columns, image_paths=paths, messages=row.messages
        )

    def segment(self, text: str, media: Media, add_start: bool = False) -> Segment:
        """Without its positions. `text` has a placeholder for each image and `fitted` video."""
        plain, shown = self.plain_ids(text, add_start), text.replace(SEAM, "")
        if not (media.images or media.videos):
            return Segment(np.array(plain, np.int64), shown, media={}, raw_media={})
        processor, seam = self._processor_for(text)
        ids, inputs = self._process(processor, text, media, add_start)
        inputs = {
            n: value[:, ids != seam] if per_token(n) else value for n, value in inputs.items()
        }
        raw: dict[str, Any] = inputs
        if not self.spec.adapter.feeds_vllm_tensors:
            videos = [(video.frames, video.metadata()) for video in media.videos]
            raw = {"ids": plain, "image": media.images, "video": videos}
        return Segment(ids[ids != seam].numpy(), shown, media=inputs, raw_media=raw)

    def plain_ids(self, text: str, add_start: bool = False) -> list[int]:
        """With one id for each placeholder, and none for the seams of escaped text."""
        processor, seam = self._processor_for(text)
        tokenizer = getattr(processor, "tokenizer", processor)
        ids = tokenizer(text, add_special_tokens=add_start)["input_ids"]
        return [token for token in ids if token != seam]

    def reply_ids(self, start: str, text: str) -> list[int]:
        """Those of a reply's text, which follows `start`."""
        before, whole, alone = (self.plain_ids(piece) for piece in (start, start + text, text))
        # Some tokenizers put a space before a text, and some merge across the join.
        return whole[len(before) :] if whole[: len(before)] == before else alone

    def _processor_for(self, text: str) -> tuple[Any, int]:
        """The processor, and its id for SEAM, the mark in escaped text (-1 if there is none)."""
        if SEAM not in text:
            return self.spec.processor, -1
        processor = self.escaper.processor
        return processor, getattr(processor, "tokenizer", processor).convert_tokens_to_ids(SEAM)

    def locate_media(self, segment: Segment, media: Media) -> None:
        """Gives it its positions and its pictures, once its ids are final."""
        spec, ids = self.spec, torch.from_numpy(segment.ids)
        segment.positions = spec.adapter.prompt_positions(spec.skeleton, ids, segment.media).numpy()
        if items := len(media.images) + len(media.videos):
            segment.pictures = find_pictures(ids, segment.media, spec, items)
        if self.catalogue or self.supervised:
            segment.image_digests = tuple(xxh3_64_digest(image.tobytes()) for image in media.images)

    def check(self, row: Row) -> None:
        """What can be known without decoding or tokenising."""
        if not self.goes_to_an_agent(row):
            self._check_prompt(row)
        elif row.videos:
            raise BadRow(
                "it has a video, and an agent can be given only images. Keep the video's path in "
                "a column of another name, for the agent to take frames from"
            )
        else:
            self.template.options(_stand_in(row))

    def _check_prompt(self, row: Row) -> None:
        for kind, items in (("image", row.images), ("video", row.videos)):
            if items and kind not in self.spec.adapter.modalities():
                raise BadRow(f"it has {kind} input, which model.path={self.spec.path} can't take")
        self.spec.adapter.check_media(len(row.images), len(row.videos))
        options = self.template.options(row)
        characters = sum(map(_characters, row.messages)) + stored_size(options.get("tools", []))
        most = self._most_tokens(row)
        if len(row.messages) > most or self.lengths.cannot_fit(characters, most):
            raise self._too_long(row, characters)
        texts = [str(options), self.settings.prefill or ""]
        for turn in self.escaped(row).messages:
            if turn["role"] != "tool":  # A tool's turn is escaped whole.
                texts.append("".join(part.get("text", "") for part in turn["content"]))
                texts += [str(turn[key]) for key in ("tool_calls", *REASONING) if key in turn]
        for text in texts:
            for marker in self.markers:
                if marker in text:
                    raise BadRow(f"its text contains {marker}, which the model reserves for media")

    def escaped(self, row: Row) -> Row:
        """Special tokens stay text in a tool's result, and `<image>` in an assistant's turn."""
        messages = []
        for turn in row.messages:
            if turn["role"] == "tool":
                turn = turn | {"content": self.escaper.parts(turn["content"])}
            elif turn["role"] == "assistant":
                turn = self.escaper.tags(turn)
            messages.append(turn)
        return replace(row, messages=messages)

    def _most_tokens(self, row: Row) -> int:
        return self.settings.max_prompt_tokens

    def _too_long(self, row: Row, characters: int) -> BadRow:
        limit = f"data.max_prompt_tokens={self.settings.max_prompt_tokens}"
        return TooLong(f"the prompt has {characters:,} characters, far over {limit}")

    def _check_length(self, tokens: int) -> None:
        if not tokens:
            raise BadRow("the prompt is empty")
        if tokens > (limit := self.settings.max_prompt_tokens):
            raise TooLong(f"the prompt has {tokens} tokens, over data.max_prompt_tokens={limit}")
        if tokens + self.max_tokens > self.spec.context_length:
            raise TooLong(
                f"its {tokens} tokens and rollout.max_tokens={self.max_tokens} exceed "
                f"the model's context of {self.spec.context_length}"
            )

    def resized(self, media: Media, row: Row) -> Media:
        """With the images at the size that the row asks for."""
        if not media.images:
            return media
        bounds = self.spec.adapter.token_side, self.settings.limits
        images = zip(media.images, row.image_options, strict=True)
        return replace(
            media, images=[resized_image(image, options, *bounds) for image, options in images]
        )

    def fitted(self, frame: np.ndarray, count: int, options: Options) -> np.ndarray:
        """A frame at the size that the row asks for, and then at a tested processor's."""
        adapter = self.spec.adapter
        bounds = adapter.token_side, self.settings.limits
        frame = resized_frame(frame, count, adapter.frame_options | options, *bounds)
        if not (adapter.tested and adapter.video_options["do_resize"]):
            return frame
        channels_first = torch.from_numpy(frame.transpose(2, 0, 1).copy())
        try:
            return adapter.resize_frame(channels_first, count).permute(1, 2, 0).numpy()
        except Exception as error:
            raise BadRow(f"is refused by the model's processor: {error}") from error

    def _process(
        self, processor: Any, text: str, media: Media, add_start: bool
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        given: dict[str, Any] = {"images": [media.images]} if media.images else {}
        if media.videos:
            given["videos"] = [[video.frames for video in media.videos]]
            given["video_metadata"] = [[video.metadata() for video in media.videos]]
            given["do_sample_frames"] = False
            if self.spec.adapter.tested:  # Its frames are fitted, and might change if fitted again.
                given["videos_kwargs"] = {"do_resize": False}
        try:
            output = processor(
                text=[text], add_special_tokens=add_start, return_tensors="pt", **given
            )
        except Exception as error:
            raise BadRow(f"the model's processor refuses it: {error}") from error
        ids = output.pop("input_ids")[0]
        output.pop("attention_mask", None)
        if self.spec.media_ids and not torch.isin(ids, torch.tensor(self.spec.media_ids)).any():
            raise BadRow("the model's chat template leaves its media out of the prompt")
        inputs = {name: self._rounded(v) for name, v in output.items() if torch.is_tensor(v)}
        return ids, self.spec.adapter.model_inputs(inputs)

    def _rounded(self, value: torch.Tensor) -> torch.Tensor:
        """vLLM casts every float to the compute dtype, even the seconds that set positions."""
        if not value.is_floating_point():
            return value
        return value.to(self.dtype) if value.ndim > 1 else value.to(self.dtype).float()


def _stand_in(row: Row, *images: Image.Image) -> Row:
    parts = [*({"type": "image"} for _ in images), text_part("(The agent writes the prompt.)")]
    return replace(
        row,
        messages=[{"role": "user", "content": parts}],
        images=[*images],
        image_options=[{} for _ in images],
        agent_options={},
    )


def _image_paths(row: Row) -> list[str]:
    """Empty unless every image is a file."""
    paths = [image for image in row.images if isinstance(image, str)]
    return paths if len(paths) == len(row.images) else []


def _characters(turn: dict[str, Any]) -> int:
    """About how many a chat template would write of it."""
    texts = [part.get("text", "") for part in turn["content"]]
    return stored_size([texts, [turn[key] for key in ("tool_calls", *REASONING) if key in turn]])
