"""Strict alignment in verl's real Megatron worker, against our transformers binding of the same weights."""

import megatron_setup  # noqa: F401
import torch
from helpers import DEVICE, same_bits
from megatron_engines import PROMPT, SEQUENCES, SPEC, TOKENS, batch, load, score, small, start_worker, sync
from megatron_layers import multimodal_without_te
from runs import MODEL
from samplers import Holder

from nvfp4_plugins import convert
from nvfp4_plugins.learners.verl.job import current_job
from nvfp4_plugins.models import strict

STRICT, TEMPERATURE = SPEC.replace(alignment="strict"), 0.7
LENGTH = 15
"""Odd, so that verl pads each sequence for tensor and for context parallelism."""


def twin_scores(model, ids):
    ids, scorer = ids.to(DEVICE), current_job().scorer("actor").score_logits
    scores = strict.score(model, ids.roll(-1, 1), TEMPERATURE, TOKENS, scorer=scorer, input_ids=ids)
    return scores[0][:, PROMPT - 1 : -1].cpu()


def gradient_norm(model, scores):
    """Of PPO's loss at a ratio of 1, with advantages of 1."""
    scores.mean().backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None]).float().norm().item()


def observe_strict(folder, name, family, *settings):
    """Scores, trains, syncs, saves and resumes. Returns what a test should look at."""
    from megatron.core import parallel_state

    from nvfp4_plugins.learners.verl.hooked import take_first_update, take_status

    if family == "qwen3_5_moe":
        multimodal_without_te()
    worker = start_worker(small(folder, f"{MODEL}.path={folder / family}", *settings, alignment="auto"))
    ids = torch.randint(2, TOKENS, (SEQUENCES, LENGTH), generator=torch.Generator().manual_seed(0))
    twin, warm = convert(load(folder / family), STRICT), {"temperature": TEMPERATURE}
    got, want = score(worker, ids, **warm), twin_scores(twin, ids)
    seen = {"bits": same_bits(got, want)}
    seen["truncates as set"] = bool(current_job().truncation) == any("top_p" in setting for setting in settings)
    sync(worker, holder := Holder(twin, STRICT))
    seen["holds the first weights"] = holder.holds(twin)

    def update(old):
        fields = {"old_log_probs": old, "rollout_log_probs": old, "advantages": torch.ones_like(got)}
        return worker.train_batch(batch(ids, **fields, **warm))

    output = update(got)
    seen["gradient norm"] = None if output is None else output["metrics"]["grad_norm"] / gradient_norm(twin, want)
    # Before any sync, so that an overlapped gather of the new weights is still to come.
    trained = score(worker, ids, **warm)
    sync(worker, holder)
    worker.save_checkpoint(str(folder / name), global_step=1)
    twin = convert(load(folder / name / "model/huggingface", folder / family), STRICT)
    seen["bits after an update"] = same_bits(trained, twin_scores(twin, ids))
    seen["holds the trained weights"], seen["gain"] = holder.holds(twin), (trained - got).mean().item()

    if worker.engine.module[0].ddp_config.overlap_param_gather:
        # In the trainer's order: it saves straight after an update, and syncs only then.
        update(trained)
        worker.save_checkpoint(str(early := folder / f"{name} early"), global_step=1)
        sync(worker, holder)
        twin = convert(load(early / "model/huggingface", folder / family), STRICT)
        seen["saves every rank's update"], trained = holder.holds(twin), score(worker, ids, **warm)

    if not worker.engine.tf_config.moe_grouped_gemm:  # our stand-in for those linears has no sharded state
        worker.engine.checkpoint_mananager.use_dist_checkpointing = True
        worker.save_checkpoint(str(sharded := folder / f"{name} sharded"), global_step=1)
        update(trained)
        sync(worker, holder)
        seen["holds later weights"] = not holder.holds(twin)
        worker.load_checkpoint(str(sharded))
        sync(worker, holder)
        seen["resumes"] = holder.holds(twin) and same_bits(score(worker, ids, **warm), trained)
    take_status(), take_first_update()
    parallel_state.destroy_model_parallel()
    return seen
