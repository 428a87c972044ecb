"""Real OpenRLHF runs on the quickstart's task."""

import ast
import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from clusters import QUICKSTART, cluster
from helpers import GPU
from openrlhf_standins import OPENRLHF_ON_CPU, OPENRLHF_PACKAGES

sys.path.append(str(QUICKSTART))
import echo_task
from run import FEW_CORES, LOCAL_ONLY

SUPPORT = Path(__file__).parent
UNPATCHED = [Path(sys.prefix, "bin", "nvfp4"), "run", "openrlhf"]
PATCHED = ["-m", "openrlhf.cli.train_ppo_ray", "--plugin", "nvfp4"]
PROMPTS = 8


@dataclasses.dataclass
class Run:
    folder: Path
    code: int
    output: str

    def steps(self):
        return [ast.literal_eval(step) for step in re.findall(r"Global step \d+: (\{.*\})", self.output)]

    def series(self, name):
        return [step[name] for step in self.steps()]

    def scored_tokens(self):
        """Of the rollouts, at any age."""
        counts = ("nvfp4/compared_tokens", "nvfp4/stale_tokens")
        return [
            sum(value for name, value in step.items() if name.startswith(counts)) - step.get("nvfp4/probe_tokens", 0)
            for step in self.steps()
        ]

    def assert_trained(self, steps):
        assert len(norms := self.series("actor_grad_norm")) == steps and 0 < min(norms) <= max(norms) < 20, self.output
        assert min(self.series("nvfp4/sync_changed_fraction")) >= 1 / 3 and min(self.series("nvfp4/sync_bytes")) > 0
        lengths = zip(self.series("rollout/response_length_mean"), self.series("rollout/num_samples"))
        assert self.scored_tokens() == [round(length * count) for length, count in lengths]


def write_task(folder, steps):
    echo_task.write_model(folder / "model")
    rows = ({"input": f"?{index % 10}" * (1 + index % 3), "label": str(index % 10)} for index in range(PROMPTS * steps))
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def arguments(folder):
    return f"""
        --actor.model_name_or_path {folder}/model --reward.remote_url {SUPPORT}/echo_reward.py
        --data.prompt_dataset {folder}/prompts.jsonl --data.label_key label --data.max_len 64
        --actor.num_gpus_per_node 1 --ref.num_gpus_per_node 1 --critic.num_gpus_per_node 1
        --vllm.num_engines 1 --vllm.gpu_memory_utilization 0.05 {"" if GPU else "--vllm.enforce_eager"}
        --ds.attn_implementation sdpa --algo.advantage.estimator group_norm --algo.kl.init_coef 0
        --rollout.batch_size {PROMPTS} --rollout.n_samples_per_prompt 8 --rollout.max_new_tokens 6
        --rollout.micro_batch_size 16 --train.micro_batch_size 8 --train.batch_size 32
        --actor.adam.lr 4e-3 --actor.lr_warmup_ratio 0 --actor.lr_scheduler constant
        --ckpt.output_dir {folder}/final --ckpt.path {folder}/checkpoints
    """.split()


def environment(base=os.environ, **faults):
    folders = [OPENRLHF_PACKAGES, *([SUPPORT, SUPPORT / "planted"] if faults else []), base.get("PYTHONPATH")]
    return {
        **base,
        **LOCAL_ONLY,
        **FEW_CORES,
        **({} if GPU else OPENRLHF_ON_CPU),
        "OMP_NUM_THREADS": "1",
        "PLANTED_FAULTS": json.dumps(faults),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))),
        "PYTHONUNBUFFERED": "1",
        "RAY_DEDUP_LOGS": "0",
    }


def train(folder, more, program=UNPATCHED, gpus=(1,) if GPU else (4,), base=os.environ, **faults):
    variables, log = environment(base, **faults), folder / "log.txt"
    with cluster(variables, gpus) as address, log.open("w") as file:
        command = [sys.executable, *program, *arguments(folder), *more.split()]
        output = {"stdout": file, "stderr": subprocess.STDOUT}
        code = subprocess.run(command, env=variables | {"RAY_ADDRESS": address}, **output, timeout=1200).returncode
    return Run(folder, code, log.read_text(errors="replace"))
