"""GRPO on plain transformers, one sequence at a time. It uses nothing from rlvlm."""

import re

import numpy as np
import torch
import transformers as tf


class Oracle:
    def __init__(self, path, device="cpu"):
        config = tf.AutoConfig.from_pretrained(path)
        sees = hasattr(config, "vision_config")
        auto = tf.AutoModelForImageTextToText if sees else tf.AutoModelForCausalLM
        # The default attention leaves out a cap on the scores.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention = {"attn_implementation": "eager"} if capped else {}
        self.model = auto.from_pretrained(path, dtype=torch.float32, **attention).eval()
        # Qwen4's indexer breaks ties in another way on a GPU.
        has_ties = "qwen4" in config.model_type and torch.cuda.is_available()
        self.model.to("cuda" if has_ties else device)
        self.processor = (tf.AutoProcessor if sees else tf.AutoTokenizer).from_pretrained(path)
        size = len(getattr(self.processor, "tokenizer", self.processor))
        self.banned = list(range(size, config.get_text_config().vocab_size))
        for name in ("image_token_id", "video_token_id", "audio_token_id"):
            self.banned += [getattr(config, name)] if hasattr(config, name) else []

    def text(self, row):
        images, videos = row.get("images", []), row.get("videos", [])
        text = row["prompt"]
        if "<image>" not in text:
            text = "<image>" * len(images) + "<video>" * len(videos) + text
        return self.processor.apply_chat_template(
            [{"role": "user", "content": self.parts(text)}],
            add_generation_prompt=True,
            tokenize=False,
        )

    def parts(self, text):
        return [
            {"type": piece[1:-1]} if piece[0] == "<" else {"type": "text", "text": piece}
            for piece in re.split("(<image>|<video>)", text)
            if piece
        ]

    def encode(self, row):
        return self.process(self.text(row), row.get("images", []), row.get("videos", []))

    def process(self, text, images, videos):
        media = {"images": [images]} if images else {}
        for frames in videos:
            count = len(frames)
            about = {"fps": 2.0, "duration": count / 2, "total_num_frames": count}
            media["videos"] = [[np.stack(frames)]]
            media["video_metadata"] = [[about | {"frames_indices": list(range(count))}]]
            media["do_sample_frames"] = False
        return dict(self.processor(text=[text], return_tensors="pt", **media))

    def logits(self, inputs):
        inputs = dict(tf.BatchFeature(inputs).to(self.model.device))
        if "num_frames_per_video" in inputs:  # Gemma 4's `forward` doesn't pass it on.
            base, video = self.model.model, ("pixel_values_videos", "video_position_ids")
            given = map(inputs.pop, (*video, "num_frames_per_video"))
            features = inputs["mm_encoder_outputs"] = {"video": base.get_video_features(*given)}
            if "pixel_values" in inputs:
                given = map(inputs.pop, ("pixel_values", "image_position_ids"))
                features["image"] = base.get_image_features(*given)
        return self.model(**inputs).logits[0].cpu()

    def distribution(self, row, completion, temperature=1.0):
        inputs, completion = self.encode(row), completion.long()
        prompt = inputs["input_ids"].shape[1]
        inputs["input_ids"] = torch.cat([inputs["input_ids"], completion[None]], 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        for name in {"token_type_ids", "mm_token_type_ids"} & set(inputs):
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(completion)))
        logits = self.logits(inputs)[prompt - 1 : -1] / temperature
        logits[:, self.banned] = -torch.inf
        return logits.log_softmax(-1)

    def log_probs(self, row, completion, temperature=1.0):
        distribution = self.distribution(row, completion, temperature)
        return distribution[torch.arange(len(completion)), completion]

    def all_log_probs(self, rows, groups, temperature=1.0):
        pairs = [(row, c) for row, group in zip(rows, groups, strict=True) for c in group]
        return torch.cat([self.log_probs(row, c, temperature) for row, c in pairs])

    def grpo(self, rows, groups, rewards, ref_log_probs, kl_coef, temperature=1.0):
        """The on-policy loss, and its gradients by name."""
        self.model.zero_grad()
        log_probs = self.all_log_probs(rows, groups, temperature)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        lengths = torch.tensor([len(completion) for group in groups for completion in group])
        advantages = advantages.flatten().repeat_interleave(lengths).float()
        difference = ref_log_probs - log_probs
        kl = difference.exp() - difference - 1
        loss = (-advantages * (log_probs - log_probs.detach()).exp() + kl_coef * kl).mean()
        loss.backward()
        return loss.item(), gradients(self.model)


def gradients(model):
    """Without what an engine doesn't train: n-gram tables, and an unused audio tower or indexer."""
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for name, parameter in model.named_parameters()
        if not (re.search("audio|indexer", name) and parameter.grad is None)
        and "ngram_embedding" not in name
    }


def relative_error(found, expected):
    """The relative L2 distance of two sets of named tensors."""
    assert found.keys() == expected.keys()
    distance = sum(
        (found[n].cpu().double() - expected[n].cpu().double()).square().sum() for n in expected
    )
    size = sum(value.cpu().double().square().sum() for value in expected.values())
    assert size > 0
    return float((distance / size).sqrt())
