"""What a validation was measured with. Two values can be compared only if this is the same."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlvlm.redaction import redact_settings
from rlvlm.settings import Settings, flat
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.run.drift import read_inputs
from rlvlm.trainer.run.resume import OPERATIONAL
from rlvlm.trainer.storage.checkpoint_format import saved
from rlvlm.trainer.storage.folder import read_settings

# The settings that can change a model's validation. The rows are compared by their content.
_MEASURING = re.compile(
    r"(reward|env)\.(?!processes$)|rollout\.(val\.|max_tokens$|stop$)|model\.processor\."
    r"|data\.(?!(train|val|weights|shuffle|drop_solved_after|media_dir)$)"
)
_ROWS = "the rows of data.val"


@dataclass
class Conditions:
    """It holds only hashes, since it is stored in a model's folder, which users publish."""

    #: By their dotted keys.
    settings: dict[str, str]
    #: By the words that name each to the user.
    fingerprints: dict[str, str]

    @classmethod
    def of(cls, settings: Settings, inputs: Inputs) -> Self:
        fingerprints = inputs.code | inputs.graders
        fingerprints["the starting model"] = inputs.spec.source.fingerprint()
        fingerprints[_ROWS] = _digest(inputs.data["data.val"].digests)
        return cls(_measuring(asdict(settings)), fingerprints)

    @classmethod
    def stored_in(cls, run: Path) -> Self | None:
        """For a stored run whose `best/` doesn't have them: what its other files tell."""
        if (settings := read_settings(run)) is None:
            return None
        checkpoints, fingerprints = saved(run), {}
        if checkpoints and (stored := read_inputs(checkpoints[0])):
            fingerprints = stored.code
            if "data.val" in stored.rows:
                fingerprints[_ROWS] = _digest(stored.rows["data.val"])
        return cls(_measuring(settings), fingerprints)

    def changed_since(self, earlier: Self) -> list[str]:
        """The names of what differs. A setting that is new to rlvlm had its default."""
        old = _measuring(asdict(Settings())) | earlier.settings
        new = _measuring(asdict(Settings())) | self.settings
        names = [key for key in sorted(old | new) if old.get(key) != new.get(key)]
        for name, digest in earlier.fingerprints.items():
            if self.fingerprints.get(name, digest) != digest:
                names.append(name)
        return names


def _measuring(settings: Mapping[str, Any]) -> dict[str, str]:
    """Secrets are left out: a new key changes no score, and a password's hash can be guessed."""
    return {
        key: sha256(ascii(value).encode()).hexdigest()
        for key, value in flat(redact_settings(settings))
        if _MEASURING.match(key) and not OPERATIONAL.match(key)
    }


def _digest(rows: np.ndarray) -> str:
    return sha256(rows.tobytes()).hexdigest()
