"""The folder that vLLM takes as its model. Its path is part of the key of vLLM's compile cache."""

import hashlib
import json
import tempfile
from pathlib import Path

import torch
from vllm import envs

from rlvlm.models.saving.export import write_description
from rlvlm.models.spec import ModelSpec


def model_folder(spec: ModelSpec, dtype: torch.dtype, media_limits: object) -> Path:
    """Named after its contents, so that another run of the same model finds what was compiled.

    The limits count too: with no media vLLM compiles another graph, but leaves them out of its key.
    """
    salt = json.dumps(media_limits, sort_keys=True, default=repr)
    try:
        return _write(spec, dtype, salt, Path(envs.VLLM_CACHE_ROOT, "rlvlm"))
    except OSError:  # An engine that compiles nothing runs with a read-only home too.
        return _write(spec, dtype, salt, Path(tempfile.mkdtemp(prefix="rlvlm-vllm-")))


def _write(spec: ModelSpec, dtype: torch.dtype, salt: str, root: Path) -> Path:
    """Each file appears whole, and with the same bytes from whichever replica is first."""
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root, prefix=".") as scratch:
        write_description(spec, dtype, new := Path(scratch))
        names = sorted(path.relative_to(new) for path in new.rglob("*") if path.is_file())
        digest = hashlib.sha256(salt.encode())
        for name in names:
            digest.update(bytes(name) + hashlib.sha256((new / name).read_bytes()).digest())
        folder = root / digest.hexdigest()[:32]
        for name in names:
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).replace(folder / name)
    return folder
