"""Moves an engine's tensors to host memory while another group has the GPU."""

from collections.abc import Callable, Collection, Iterable, Mapping

import torch


class Offload:
    """It empties and refills storages, so that every view and wrapper of them stays valid."""

    def __init__(self, parts: Mapping[str, Callable[[], Iterable[torch.Tensor]]]) -> None:
        self.parts = parts
        self._offloaded: dict[str, list[tuple[torch.UntypedStorage, torch.UntypedStorage]]] = {}

    def hold(self, wanted: Collection[str]) -> None:
        """Leaves just the `wanted` parts on the device."""
        for part, tensors in self.parts.items():
            if part in wanted:
                for storage, copy in self._offloaded.pop(part, ()):
                    storage.resize_(copy.nbytes()).copy_(copy)
            elif part not in self._offloaded:
                self._offloaded[part] = []
                for tensor in tensors():
                    storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
                    if storage.nbytes() and storage.resizable():
                        copy = torch.UntypedStorage(storage.nbytes()).copy_(storage)
                        self._offloaded[part].append((storage.resize_(0), copy))
        torch.cuda.empty_cache()
