"""Times the update of an episode that forgets screenshots, as a tree and as a row for each turn."""

import contextlib
import io
import tempfile
from statistics import median

import rlvlm
from scripts.benchmarks import environments
from scripts.benchmarks.works import SMOLVLM
from scripts.gpu_check.screens import WINDOWS, a_row_for_each_turn

TURNS, TURN_TOKENS = 12, 16


def time_screens(steps: int, dtype: str, overrides: list[str]) -> None:
    print(f"\nscreens: {TURNS} turns, each with a screenshot of one tile, and a trained tower")
    print(f"{'':<26}{'update s':>10}{'images':>10}{'tokens':>10}{'grad norm':>11}")
    for keep, drop in WINDOWS:
        taken: dict[str, list[dict[str, float]]] = {"tree": [], "rows": []}
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stdout(io.StringIO()),
            rlvlm.Session([*_overrides(folder, dtype, keep, drop), *overrides]) as session,
        ):
            (group,) = session.sample([{"prompt": "Click the button."}], n=1)
            group.episodes[0].advantage = 1.0
            layouts = {"tree": [group], "rows": a_row_for_each_turn(group)}
            session.log(session.update([group], lr=0))  # To warm up.
            for _ in range(steps):
                for name, groups in layouts.items():
                    session.log(metrics := session.update(groups, lr=0))
                    taken[name].append(metrics)
        seconds = {name: median(m["time/update"] for m in found) for name, found in taken.items()}
        for name, (metrics, *_) in taken.items():
            counts = "".join(f"{metrics[f'actor/{n}_computed']:>10}" for n in ("images", "tokens"))
            label = f"keep {keep}, drop {drop}: {name}"
            print(f"{label:<26}{seconds[name]:>10.2f}{counts}{metrics['grad_norm']:>11.4f}")
        print(f"The tree is {seconds['rows'] / seconds['tree']:.2f} times as fast.", flush=True)


def _overrides(folder: str, dtype: str, keep: int, drop: int) -> list[str]:
    settings = {
        "model.path": SMOLVLM,
        "model.dtype": dtype,
        "model.processor": "{do_image_splitting: false, size: {longest_edge: 512}}",
        "env.factory": f"{environments.__file__}:Screens",
        "env.max_turns": TURNS,
        "env.max_tokens": 4096,
        "env.keep_images": keep,
        "env.drop_images": drop,
        "reward.functions": "[]",
        "algorithm.kl_coef": 0,
        "rollout": "transformers",
        "rollout.max_tokens": TURN_TOKENS,
        "rollout.ignore_eos": "true",
        "trainer.save_every": 0,
        "trainer.output_dir": folder,
    }
    return [f"{key}={value}" for key, value in settings.items()]
