"""Real SGLang, with its schedulers in processes of their own, on the GPU or on the CPU."""

import contextlib
import json
import os
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from helpers import GPU, ROOT

from nvfp4_plugins import record
from nvfp4_plugins.standins.environment import SGLANG_ARGUMENTS, SGLANG_PACKAGES, python_path

if not find_spec("sgl_kernel"):
    missing = [SGLANG_PACKAGES, *([ROOT / "ci/offline/standins-sglang"] if GPU else [])]
    sys.path += map(str, missing)
    os.environ["PYTHONPATH"] = python_path(*missing)

SESSIONS = not version("sglang").startswith("0.")
WITHOUT_LIBRARIES = {"sampling_backend": "pytorch", "grammar_backend": "none"}


def other_models(*needed):
    """Every process would import them all."""
    folder = Path(find_spec("sglang").origin).parent / "srt" / "models"
    return ",".join(path.stem for path in folder.iterdir() if path.stem not in needed)


@contextlib.contextmanager
def engine(folder, spec=None, kind=None, **arguments):
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = other_models("qwen3_moe")
    from sglang import Engine

    settings = {
        "quantization": record.METHOD,
        "json_model_override_args": json.dumps({record.KEY: record.make_record(spec)} if spec else {}),
        "skip_tokenizer_init": True,
        "host": "127.0.0.1",
        "max_total_tokens": 4096,
        "max_running_requests": 16,
        "chunked_prefill_size": 128,
        "mem_fraction_static": 0.5,
        "watchdog_timeout": 900,
        **({**WITHOUT_LIBRARIES, "cuda_graph_bs": [2, 8], "enable_memory_saver": True} if GPU else SGLANG_ARGUMENTS),
        **({"attention_backend": "torch_native"} if spec and spec.alignment == "experts" else {}),
    }
    with mock.patch.dict(os.environ, SGLANG_CPU_OMP_THREADS_BIND="0|1" if arguments.get("tp_size") == 2 else "all"):
        started = (kind or Engine)(model_path=str(folder), **settings | arguments)
    try:
        yield started
    finally:
        started.shutdown()


def sample(started, prompts, tokens=8, temperature=1.0, **more):
    """For each prompt: the whole sequence, and the log-probabilities of its sampled part."""
    settings = {"temperature": temperature, "max_new_tokens": tokens, "ignore_eos": True, **more}
    samples = []
    for prompt, output in zip(prompts, started.generate(None, settings, input_ids=prompts, return_logprob=True)):
        logprobs, ids, _ = zip(*output["meta_info"]["output_token_logprobs"])
        samples.append(([*prompt, *ids], list(logprobs)))
    return samples


def _wait_until_idle(started):
    """SGLang fails an update that finds the remains of a request, and its scheduler dies if a release does."""
    while not started.flush_cache().success:
        time.sleep(0.05)


def sleep_and_wake(started):
    _wait_until_idle(started)
    started.release_memory_occupation()
    started.resume_memory_occupation()


def reload(started, folder):
    """Returns the error's message, or None."""
    _wait_until_idle(started)
    good, message, *_ = started.update_weights_from_disk(str(folder))
    return None if good else message


def update(started, *calls):
    """One update, from the tensors of each call. Returns the first error's message, or None."""
    _wait_until_idle(started)
    answers = [started.begin_weight_update()] if SESSIONS else []
    answers += [started.update_weights_from_tensor([(name, t.clone()) for name, t in call]) for call in calls]
    answers += [started.end_weight_update()] if SESSIONS else []
    return next((message for good, message in answers if not good), None)


def resolved(**arguments):
    from sglang.srt.server_args import ServerArgs

    made = ServerArgs(**arguments)
    if hasattr(made, "resolve_once"):
        made.resolve_once()
    return made
