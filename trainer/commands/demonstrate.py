"""`rlvlm demonstrate`: writes SFT rows, from episodes that an environment's own script plays."""

import asyncio
import base64
import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlvlm.console import say
from rlvlm.data.rows import Row
from rlvlm.env.catalogue import DEFAULT_ENV
from rlvlm.env.loading import FromPython
from rlvlm.env.runner import EnvRunner
from rlvlm.env.stored_images import StoredObservation, images_in, load
from rlvlm.errors import UserError, require
from rlvlm.progress import doing
from rlvlm.rewards.results import Failure
from rlvlm.seeds import derive_seed
from rlvlm.settings import Settings
from rlvlm.trainer.storage.folder import replace_text
from rlvlm.workers.runtime.event_loop import together, wait
from rlvlm.workers.user_code.environments import Environments


def run(settings: Settings) -> None:
    """Writes `data.train`, with a row for each prompt of `trainer.steps` steps."""
    name, factory, steps = settings.data.train, settings.env.factory, settings.trainer.steps
    is_file = isinstance(name, str) and name.endswith(".jsonl")
    require("data.train", name, is_file, "the .jsonl file to write")
    require("env.factory", factory, isinstance(factory, str), "one environment")
    require("trainer.steps", steps, bool(steps), "set, to say how many rows are needed")
    assert steps
    if (path := Path(name).expanduser()).exists():
        raise UserError(f"data.train={name} exists. Delete it, or name another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with doing("playing the demonstrations"), Environments(settings, FromPython()) as environments:
        if not environments.catalogue[DEFAULT_ENV].has_step:
            raise UserError("env.factory has no `step`, to take a demonstration's replies.")
        if environments.catalogue[DEFAULT_ENV].has_context:
            raise UserError("env.factory has a `context`, which demonstrations can't go through.")
        rows = wait(_play_all(environments, settings, steps * settings.trainer.prompts_per_step))
    replace_text(path, (json.dumps(row) + "\n" for row in rows))
    mean = sum(row["reward"] for row in rows) / len(rows)
    say(f"Wrote {len(rows)} demonstrations to {path}. Their mean reward is {mean:.3f}.")
    counts = {sum("image" in part for part in row["messages"][0]["content"]) for row in rows}
    if settings.env.keep_images is not None and settings.env.reset_images is None:
        say(f"All images of their prompts came from `reset`: env.reset_images={max(counts)}.")


async def _play_all(
    environments: Environments, settings: Settings, count: int
) -> list[dict[str, Any]]:
    # No model is waited for, so more episodes than cores would only take memory.
    slots = asyncio.Semaphore(min(settings.env.concurrency, os.cpu_count() or 1))
    host = environments.local_host

    async def play(number: int) -> dict[str, Any]:
        async def call(method: Callable[..., Any], *args: Any) -> Any:
            if isinstance(result := await host.run_method(number, method, args), Failure):
                raise UserError(f"Demonstration {number}: {method.__name__}: {result.cause}")
            return result

        seed = derive_seed(settings.trainer.seed, "demonstration", number)
        async with slots:
            row = None
            try:
                row = await _play(call, seed, settings)
                return row
            finally:
                host.release(number, has_ended_well=row is not None)

    return await together(map(play, range(count)))


async def _play(call: Callable[..., Any], seed: int, settings: Settings) -> dict[str, Any]:
    blank = Row(0, [], [], [], [], None, "", {})
    observation = await call(EnvRunner.reset, DEFAULT_ENV, blank, seed, seed)
    messages, total = [], 0.0
    for _ in range(settings.env.max_turns):
        reply = await call(EnvRunner.demonstrate)
        messages.append({"role": "user", "content": _as_parts(observation, settings)})
        messages.append({"role": "assistant", "content": reply})
        observation, reward, done, is_error = await call(EnvRunner.step, reply)
        if is_error:
            raise UserError(f"The environment refused its own script's {reply!r}. {observation[0]}")
        total += reward or 0.0
        if done:
            break
    reward, _ = await call(EnvRunner.get_reward, False)
    await call(EnvRunner.close)
    return {"messages": messages, "reward": total + (reward or 0.0)}


def _as_parts(observation: StoredObservation, settings: Settings) -> list[dict[str, str]]:
    """Its images are inside it, as PNG, which loses nothing. Their own files are deleted."""
    parts = []
    for item in load(observation, settings.data):
        if isinstance(item, str):
            parts.append({"type": "text", "text": item})
        else:
            item.save(file := io.BytesIO(), "PNG")
            encoded = base64.b64encode(file.getvalue()).decode()
            parts.append({"type": "image", "image": f"data:image/png;base64,{encoded}"})
    for image in images_in(observation):
        Path(image.path).unlink()
    return parts
