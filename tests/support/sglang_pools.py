"""An SGLang engine whose scheduler describes its two pools of KV cache, in `pools.json` beside the model."""

import json
from pathlib import Path

from sglang.srt.entrypoints import engine
from sglang.srt.managers.scheduler import Scheduler

from nvfp4_plugins.patch_points import wraps
from nvfp4_plugins.samplers.sglang.runner import get_runner


def _run_scheduler(server_args, *arguments, **keywords):
    @wraps(Scheduler, "__init__")
    def _(start, *arguments, **keywords):
        start(*arguments, **keywords)
        runner = get_runner()
        pools = runner.token_to_kv_pool.full_kv_pool, runner.token_to_kv_pool.swa_kv_pool
        found = {
            "bytes": [sum(buffer.nbytes for buffer in (*pool.k_buffer, *pool.v_buffer)) for pool in pools],
            "can sleep": all(pool.memory_saver_adapter is runner.memory_saver_adapter for pool in pools),
        }
        Path(server_args.model_path, "pools.json").write_text(json.dumps(found))

    engine.run_scheduler_process(server_args, *arguments, **keywords)


class Engine(engine.Engine):
    run_scheduler_process_func = staticmethod(_run_scheduler)
