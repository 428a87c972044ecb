"""An SGLang engine for diagnosis. It sets environment variables, so give it a process of its own."""

import json
import multiprocessing.util
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ... import record
from ...errors import SettingError
from ...ops.experts import PackedExperts
from ...spec import ExecutionSpec
from ..frozen import Recording, Sample, refuse_other_splits
from . import patch_points


class Sampler:
    """A `FrozenSampler` on SGLang, on GPUs or on the CPU."""

    def __init__(
        self, path: str, spec: ExecutionSpec | None, longest: int, seed: int, arguments: Mapping[str, Any]
    ) -> None:
        """`arguments` go to `sglang.Engine`."""
        refuse_other_splits(arguments, "dp_size", "pp_size", "attn_cp_size", "nnodes")
        self.ranks = arguments.get("tp_size", 1)
        settings: dict[str, Any] = {"dtype": "bfloat16", "random_seed": seed, "skip_tokenizer_init": True}
        settings |= {"host": "127.0.0.1", "max_running_requests": 256, patch_points.names().no_prefill_graphs: True}
        if not torch.cuda.is_available():
            from ...standins import environment

            os.environ |= {
                **environment.SGLANG_ON_CPU,
                "PYTHONPATH": environment.python_path(environment.SGLANG_PACKAGES),
            }
            if self.ranks > 1:  # SGLang would ask for one NUMA node for each rank
                os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", _cores_by_rank(self.ranks))
            sys.path.insert(0, str(environment.SGLANG_PACKAGES))
            settings |= {**environment.SGLANG_ARGUMENTS, "max_total_tokens": max(16384, 2 * longest)}
            settings |= {} if spec and spec.alignment == "strict" else {"attention_backend": "torch_native"}
        if spec is not None:
            overrides = json.dumps({record.KEY: record.make_record(spec)})
            settings |= {"quantization": record.METHOD, "json_model_override_args": overrides}
            settings |= {"disable_cuda_graph": True} if spec.reference_only else {}

        from .probe import Engine

        self._engine = Engine(model_path=path, **settings | dict(arguments))
        # A process waits for its children when it exits, so the engine must be shut down first.
        multiprocessing.util.Finalize(None, self._engine.shutdown, exitpriority=0)
        self.spec = spec and self._ask("spec")[0]

    def _ask(self, question: str, **arguments: Any) -> list[Any]:
        """Calls a method of the probe in each rank's scheduler, and returns the answers by rank.

        SGLang's RPCs return no value, so the answers come in files.
        """
        with tempfile.TemporaryDirectory() as folder:
            self._engine.collective_rpc("nvfp4_answer", question=question, folder=folder, **arguments)
            return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(self.ranks)]

    def generate(self, prompts: list[list[int]], tokens: int, temperature: float) -> list[Sample]:
        settings = {"temperature": temperature, "max_new_tokens": tokens, "ignore_eos": True}
        outputs = self._engine.generate(input_ids=prompts, sampling_params=settings, return_logprob=True)
        scored = (output["meta_info"]["output_token_logprobs"] for output in outputs)
        return [
            Sample(prompt, [row[1] for row in rows], [row[0] for row in rows]) for prompt, rows in zip(prompts, scored)
        ]

    def experts(self, layer: int) -> list[PackedExperts] | None:
        shares = self._ask("experts", layer=layer)
        return shares if all(shares) else None

    def start_recording(self, tokens: int, rows: int) -> None:
        # A cached prefix would not reach the recorder. SGLang declines to flush while a request ends, so we retry.
        for _ in range(200):
            if self._engine.flush_cache().success:
                break
            time.sleep(0.05)
        else:
            raise SettingError("SGLang does not flush its cache: pass --engine disable_radix_cache=true")
        self._ask("start_recording", tokens=tokens, rows=rows)

    def stop_recording(self) -> list[dict[int, Recording]]:
        return self._ask("stop_recording")


def _cores_by_rank(ranks: int) -> str:
    """Divides this process's cores among the ranks, in SGLang's notation. Ranks share cores if there are too few."""
    cores = sorted(os.sched_getaffinity(0))
    return "|".join(",".join(map(str, cores[rank::ranks] or cores)) for rank in range(ranks))
