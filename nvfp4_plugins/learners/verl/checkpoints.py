"""Finds the checkpoint that a launch resumes. Launches without the flag run this too, so it imports nothing heavy."""

import os
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ... import record
from ...plugins.resume import RESUME_IN_BF16, announce_start_without_flag, check_resume_without_flag
from .keys import ACTOR, ENVIRONMENT, MODEL, override_key, plain


def resumed_config(config: Any) -> Path | None:
    """Returns the path of the actor's `config.json` in the checkpoint that verl will load, if any."""
    mode, folder = plain(config, "trainer.resume_mode"), None
    if mode == "resume_path" and (given := plain(config, "trainer.resume_from_path")):
        folder = Path(given)
    elif mode == "auto":
        # This follows verl's `find_latest_ckpt_path`, whose module would import every training engine.
        latest = Path(plain(config, "trainer.default_local_dir"), "latest_checkpointed_iteration.txt")
        if latest.exists() and (step := latest.with_name(f"global_step_{int(latest.read_bytes())}")).exists():
            folder = step
    model = "actor/model" if plain(config, f"{ACTOR}.strategy") == "megatron" else "actor"
    return folder and folder / model / "huggingface" / "config.json"


def check_without_flag(config: Any) -> None:
    """Raises `SettingError` if a launch without `--plugin` would resume an NVFP4 run in BF16."""
    if resumed := resumed_config(config):
        check_resume_without_flag(resumed)
        if os.environ.get(RESUME_IN_BF16) == "1":
            # verl's legacy trainer validates its config once more in a Ray worker.
            OmegaConf.update(config, f"{ENVIRONMENT}.{RESUME_IN_BF16}", "1", force_add=True)
    model = plain(config, f"{MODEL}.hf_config_path") or plain(config, f"{MODEL}.path")
    if announce_start_without_flag(Path(model, "config.json")):
        # Otherwise this run's checkpoints would inherit a spec that they were not trained with.
        OmegaConf.update(config, f"{override_key(config)}.{record.KEY}", None, force_add=True)
