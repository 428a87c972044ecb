"""The gap on Granite 3.1 1B-A400M with real vLLM, for the table and the plot in docs/diagnose.md. It needs no GPU."""

import argparse
import json

from results import FOLDER

from nvfp4_plugins.cli import main as nvfp4
from nvfp4_plugins.prompts.files import BUILT_IN
from nvfp4_plugins.reporting.plots import tail_plot

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ARMS = {
    "bf16": ["bf16"],
    "per-tensor": ["alignment=experts", "weight_scale=expert", "activation_scale=tensor"],
    "experts": ["alignment=experts"],
    "w4a16": ["alignment=experts", "preset=w4a16"],
}


def measure(arm, sequences):
    # A system message takes the place of Granite's long default one.
    system, prompts = {"role": "system", "content": "Be precise."}, FOLDER / f"granite-{arm}.prompts.jsonl"
    prompts.write_text("".join(json.dumps([system, {"role": "user", "content": text}]) + "\n" for text in BUILT_IN))
    files = [f"--prompts={prompts}", *(f"--{kind}={FOLDER}/granite-{arm}.{kind}" for kind in ("json", "html"))]
    spec = [f"--nvfp4={option}" for option in ARMS[arm]]
    if code := nvfp4(["diagnose", MODEL, "--sampler=vllm", f"--sequences={sequences}", "--no-control", *files, *spec]):
        raise SystemExit(code)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS), help="the ones to measure anew")
    parser.add_argument("--sequences", type=int, default=32)
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for arm in arguments.arms:
        measure(arm, arguments.sequences)
    paths = {arm: FOLDER / f"granite-{arm}.json" for arm in ARMS}
    tails = {arm: json.loads(path.read_text())["tails"]["run"] for arm, path in paths.items() if path.exists()}
    (FOLDER / "granite-gaps.svg").write_text(tail_plot(tails))


if __name__ == "__main__":
    main()
