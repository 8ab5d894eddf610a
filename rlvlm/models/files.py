"""The one loader: every engine gets a model's starting weights here, whole or one at a time."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import nn

from rlvlm.compat.transformers import fuse_only_in_bf16_on_gpus
from rlvlm.models.loading.stored import StoredTensors, run_time_names
from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import ngram_tables, table_parts
from rlvlm.weights import with_update

#: What a layer's fused experts are made of, in a folder that has each expert apart.
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class WeightFiles:
    def __init__(self, spec: ModelSpec, merged_in: torch.dtype | None) -> None:
        """A starting adapter is merged at the precision `merged_in`, or with None, left out."""
        self.spec, self._merged_in, self._error = spec, merged_in, spec.source.base.error
        self._tensors = StoredTensors(spec.source.base, spec.config, spec.quantisation)
        self.expected = spec.skeleton.state_dict(keep_vars=True)
        # By the tensor's id, not its name, since a file holds only one name of a tied pair.
        self._keys: dict[int, str] = {}
        names = run_time_names(spec.skeleton, self._tensors.meta)
        for key, name in names.items():
            self._place(key, name)
        self._apart = self._experts_apart(names)
        self._tables = self._tables_apart(names)

    def complete(self) -> bool:
        apart = self._apart | self._tables
        return all(id(t) in self._keys or name in apart for name, t in self.expected.items())

    def read_rows(self, name: str, first: int, into: torch.Tensor) -> None:
        """Fills `into` with an n-gram table's rows from the `first`, a stored part at a time."""
        expected = self.expected[name]
        parts = self._tables.get(name) or {self._keys[id(expected)]: range(len(expected))}
        for key, rows in parts.items():
            if (start := max(rows.start, first)) < (end := min(rows.stop, first + len(into))):
                wanted = slice(start - rows.start, end - rows.start)
                into[start - first : end - first] = self._tensors.read(key, wanted)

    def read(self, name: str, expert: int | None = None) -> torch.Tensor:
        """The weight, or one expert's part of it."""
        expected = self.expected[name]
        if experts := self._apart.get(name):
            chosen = experts if expert is None else [experts[expert]]
            value = torch.stack([torch.cat([*map(self._tensors.read, keys)]) for keys in chosen])
            return self._merged(name, value if expert is None else value[0], expert)
        if id(expected) not in self._keys:
            raise self._error(f"lacks {name} in its files.")
        value = self._tensors.read(self._keys[id(expected)], ... if expert is None else expert)
        shape = expected.shape if expert is None else expected.shape[1:]
        # The Hub stores experts transposed, as [in, out]. Like transformers, detect it by shape.
        return self._merged(name, value if value.shape == shape else value.mT, expert)

    def load_model(self, dtype: torch.dtype, **options: Any) -> Any:
        """Loads on the CPU, in eval mode, since dropout would make actor and rollout differ."""
        config = copy.deepcopy(self.spec.config)
        config.update({key: options.pop(key) for key in list(options) if hasattr(config, key)})
        options |= {"config": config, "state_dict": self._tensors.read_all(dtype), "dtype": dtype}
        try:
            model_type = type(self.spec.skeleton)
            model, info = model_type.from_pretrained(None, output_loading_info=True, **options)
        except (ValueError, TypeError, ImportError, RuntimeError) as error:
            raise self._error(f"can't be loaded: {error}") from error
        if missing := sorted(info["missing_keys"]):
            raise self._error(f"lacks {len(missing)} weights, such as {missing[0]}.")
        for name, tensor in model.state_dict().items():
            if (merged := self._merged(name, tensor)) is not tensor:
                tensor.copy_(merged)
        self.spec.adapter.correct(model)
        for layer in model.modules():
            if type(layer).__name__.endswith("GatedDeltaNet"):
                fuse_only_in_bf16_on_gpus(type(layer).__module__)
        return model.eval()

    def _merged(self, name: str, value: torch.Tensor, expert: int | None = None) -> torch.Tensor:
        if not (self._merged_in and (peft := self.spec.peft)):
            return value
        if name in peft.whole:
            value = peft.whole[name][... if expert is None else expert]
        update = peft.update(name)
        return value if update is None else with_update(name, value.to(self._merged_in), update)

    def _place(self, key: str, name: str) -> None:
        """Refuses a tensor that plain loading would misread, or would drop though it matters."""
        stored, expected = self._tensors.meta[key], self.expected.get(name)
        if expected is None:
            if self._is_in_linear_layer(name):
                raise self._error(
                    f"has {key}, for which its config has no place. If it is quantised, or has "
                    "adapters inside, give the plain model."
                )
            return
        turned = ".experts." in name and stored.ndim > 1 and stored.mT.shape == expected.shape
        self._check(key, expected, stored.shape == expected.shape or turned)
        tied = self._keys.setdefault(id(expected), key)
        if tied != key and not torch.equal(self._tensors.read(tied), self._tensors.read(key)):
            raise self._error(
                f"has different values for {tied} and {key}, which its config makes one weight. "
                "If the head was trained apart, set tie_word_embeddings to false in config.json."
            )

    def _experts_apart(self, names: dict[str, str]) -> dict[str, list[list[str]]]:
        """The fused weights that are stored an expert at a time, with the keys of each expert."""
        keys, found = {name: key for key, name in names.items()}, {}
        for name, fused in self.expected.items():
            layer, _, kind = name.rpartition(".")
            if layer.endswith(".experts") and (parts := _EXPERT_PARTS.get(kind)):
                candidates = [
                    [keys.get(f"{layer}.{e}.{part}.weight", "") for part in parts]
                    for e in range(len(fused))
                ]
                if all(map(all, candidates)):
                    shape = (fused.shape[1] // len(parts), fused.shape[2])
                    for key in chain(*candidates):
                        self._check(key, fused, self._tensors.meta[key].shape == shape)
                    found[name] = candidates
        return found

    def _tables_apart(self, names: dict[str, str]) -> dict[str, dict[str, range]]:
        """The n-gram tables that are stored in parts, with the key and the rows of each part."""
        keys, found = {name: key for key, name in names.items()}, {}
        for name, table in ngram_tables(self.spec.skeleton).items():
            parts = table_parts(name, len(table.weight), self.spec.config)
            if parts.keys() <= keys.keys():
                found[name] = {keys[part]: rows for part, rows in parts.items()}
                for key, rows in found[name].items():
                    shape = (len(rows), table.embedding_dim)
                    self._check(key, table.weight, self._tensors.meta[key].shape == shape)
        return found

    def _check(self, key: str, expected: torch.Tensor, fits: bool) -> None:
        stored = self._tensors.meta[key]
        if expected.is_floating_point() and not stored.is_floating_point():
            raise self._error(
                f"has {key} as {stored.dtype}, so it is quantised. Give the original."
            )
        if not fits and self.spec.adapter.tested:
            raise self._error(f"has a {key} that doesn't fit its config.")

    def _is_in_linear_layer(self, name: str) -> bool:
        layer = self.spec.skeleton
        for part in name.split(".")[:-1]:
            if isinstance(layer := getattr(layer, part, None), nn.Linear):
                return True
        return False
