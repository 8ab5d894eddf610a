"""Runs with an agent, and plain transformers on a separate sequence for each of its calls."""

import base64
import io
import json
import shutil
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoProcessor

from tests import agent_programs
from tests.episodes import call
from tests.oracle import gradients, relative_error
from tests.rows import image_row, text_row
from tests.runs import rollouts
from tests.screens import CallOracle, contexts_of
from tests.sessions import tiny_session

PROGRAMS = agent_programs.__name__


def calling_model(model, folder, texts=None):
    """A copy whose spare ids are whole tool calls, so that even a random policy makes some."""
    processor = AutoProcessor.from_pretrained(shutil.copytree(model, folder))
    processor.tokenizer.add_tokens(texts or [call("look", place=place) for place in range(50)])
    # As a thinking model's does, it starts a new reply otherwise than it writes an earlier one.
    opening = "<|im_start|>assistant\n{% endif %}"
    assert opening in processor.chat_template
    processor.chat_template = processor.chat_template.replace(
        opening, opening.replace("\n", "\n> ")
    )
    processor.save_pretrained(folder)
    return str(folder)


def agent_session(model, folder, *overrides):
    limits = ["data.max_prompt_tokens=1000", "env.max_tokens=1000", "env.max_images=6"]
    return [*tiny_session(model, folder), *limits, "trainer.save_every=0", *overrides]


def demanding_session(model, folder):
    """Gives the model, and the overrides."""
    model = calling_model(model, folder / "model")
    (folder / "notes").mkdir()
    agent = [f"env.agent={PROGRAMS}:demanding", f"env.kwargs.notes={folder}/notes"]
    return model, agent_session(model, folder, *agent, "rollout.stop=['</tool_call>']")


def images_of(messages):
    parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
    urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def texts_of(messages):
    for message in messages:
        content = message["content"]
        yield from [content] if isinstance(content, str) else (p.get("text", "") for p in content)


def calls_log_probs(oracle, line, notes):
    """For each call, after the images that the agent says it sent."""
    sent = json.loads(Path(notes, f"{line['reward']!r}.json").read_text())
    decode, found = oracle.processor.tokenizer.decode, []
    assert len(sent) == len(line["calls"]) == agent_programs.CALLS  # No retry has added one.
    for context, completion in contexts_of(line):
        shown = decode(context)
        # The subagents' calls may have come in either order.
        noted = next(n for n in sent if all(t.strip() in shown for t in texts_of(n["messages"])))
        sent.remove(noted)
        assert noted["reply"]["content"] in decode(completion).replace("<|endoftext|>", "")
        found.append(oracle.call_log_probs(context, completion, images_of(noted["messages"])))
    return found


def assert_the_agents_step_equals_the_oracle(session, model, folder, recorded_gradients):
    groups = session.sample([image_row(), text_row()])
    assert [e.penalty_cause for group in groups for e in group.episodes] == [None] * 6
    session.log(metrics := session.update(groups, lr=0))
    lines, oracle = rollouts(session.folder, session.step), CallOracle(model)
    results = [m for line in lines for m in line["messages"] if m["role"] == "tool"]
    assert len(results) > 3 and all(result["content"][-1]["type"] == "image" for result in results)
    for line in lines:
        (first, reply), (second, _), *_ = contexts_of(line)
        assert second[: len(first) + len(reply)] == first + reply  # Its ids came back as sampled.
        assert line["calls"][2]["kept"] < len(first)  # The edited reply has no opening.

    terms = [
        -line["advantage"] * log_probs
        for line in lines
        for log_probs in calls_log_probs(oracle, line, folder / "notes")
    ]
    torch.cat(terms).mean().backward()
    expected, found = gradients(oracle.model), recorded_gradients()
    error = relative_error({name: found[name] for name in expected}, expected)
    mismatch = metrics["mismatch/mean_abs"]
    print(f"The gradients differ by {error:.1e}; the mismatch is {mismatch:.1e}")
    assert error < 1e-4 and mismatch < 1e-4
    return metrics
