"""Functions that run inside a Ray worker, each with that worker as its first argument."""

import ast
import os
import tempfile
from pathlib import Path
from unittest import mock


def compile_key(worker, setup, cache, session):
    """What vLLM names a compiled model after, and the model's folder, from a started engine."""
    from vllm.compilation.caching import aot_compile_hash_factors

    from tests.vllm_engine import in_turn

    session.mkdir()
    another_session = mock.patch.object(tempfile, "tempdir", str(session))
    with another_session, mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(cache)):
        config = in_turn(setup).llm.llm_engine.vllm_config
        return str(aot_compile_hash_factors(config)), Path(config.model_config.model)


def index_as_read_during_a_save(worker, folder):
    """Gives what a replica would find at each write of another's save, and then afterwards."""
    from vllm.compilation import backends

    import rlvlm.compat.vllm  # noqa: F401

    index, found = folder / "vllm_compile_cache.py", []
    index.write_text("{1: 'old'}")
    manager = object.__new__(backends.CompilerManager)
    manager.cache, manager.cache_file_path = {1: "new"}, str(index)
    manager.disable_cache = False

    def opening(*args):
        file = open(*args)  # noqa: PTH123, SIM115
        found.append(index.read_text())
        return file

    with mock.patch.object(backends, "open", opening, create=True):
        for manager.is_cache_updated in (False, True):
            manager.save_to_file()
    return [ast.literal_eval(text) for text in (*found, index.read_text())]
