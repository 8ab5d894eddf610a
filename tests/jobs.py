"""Small runs that are submitted to the hosts of `tests.hosts`."""

import json

from tests.conftest import ROOT
from tests.hosts import until
from tests.runs import metrics, small_run

# The loss notes where each rank is, and waits in the third step for the test to end a host.
LOSS = """
import json, os, pathlib, socket, time
import torch
from rlvlm.workers.runtime.hardware import Hardware
from rlvlm.workers.runtime.placement import Cluster

# The driver loads this file before it surveys the cluster, whose declared GPUs it would refuse.
Cluster.survey = lambda wait_s: Cluster(True, Hardware.detect())

def loss(log_probs, old, advantages, mask):
    if torch.distributed.is_initialized():
        folder, name = pathlib.Path(os.environ["NOTES"]), socket.gethostname()
        note = [socket.gethostbyname(name), torch.get_num_threads()]
        note += [os.environ["TOKENIZERS_PARALLELISM"]]
        (folder / f"{name}.note").write_text(json.dumps(note))
        while (folder / "run/checkpoints/step_000002").exists() and (folder / "hold").exists():
            time.sleep(0.1)
    return -advantages * (log_probs - old).exp()
"""


class Job:
    def __init__(self, network, model, folder, *overrides, more=""):
        self.folder, self.log, project = folder, folder / "job.log", folder / "project"
        run = [text.replace(f"{project}/", "") for text in small_run(model, project)]
        (project / "loss.py").write_text(LOSS + more)
        run += ["algorithm.loss=loss.py:loss", "algorithm.kl_coef=0", "rollout.workers=1"]
        run += [f"trainer.output_dir={folder}/run", *overrides]
        own = {"NOTES": str(folder), "OMP_NUM_THREADS": "2", "TOKENIZERS_PARALLELISM": "true"}
        submit, env = [ROOT / "scripts/submit", "train", *run], {"JOB_ENV": json.dumps(own)}
        with self.log.open("w") as output:
            self.process = network.hosts[0].run(*submit, folder=project, env=env, output=output)

    def reach(self, name):
        until(lambda: (self.folder / name).exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def hear(self, words, times=1):
        until(lambda: self.log.read_text().count(words) >= times or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def finish(self, steps):
        """Gives what it said."""
        assert self.process.wait(600) == 0, self.log.read_text()
        lines = metrics(self.folder / "run")
        assert [line["step"] for line in lines] == list(range(1, steps + 1))
        assert all(line["mismatch/mean_abs"] < 1e-4 for line in lines)
        assert (self.folder / "run/model/model.safetensors").exists()
        return self.log.read_text()

    def notes(self):
        return {path.stem: json.loads(path.read_text()) for path in self.folder.glob("*.note")}
