"""What a host needs, on any node, to run a user's tools, environments or agent."""

from dataclasses import dataclass

from rlvlm.env.loading import Code
from rlvlm.settings.data import DataSettings
from rlvlm.settings.env import EnvSettings
from rlvlm.workers.user_code.surroundings import Surroundings


@dataclass
class EnvSetup:
    code: Code
    surroundings: Surroundings
    env: EnvSettings
    data: DataSettings
    #: For `rlvlm play`.
    in_this_process: bool = False
