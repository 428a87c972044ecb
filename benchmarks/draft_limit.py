"""The modelled gain of drafts by batch and context, which sets the drafter's limits. Nothing here is a measured speed.

It applies the drafter's own cost model to the trace of `draft_acceptance.py`. The last row is the limit that the
acceptance itself sets: no CPU time shows, and a draft reads no keys of its own.
"""

import json
import random

from results import FOLDER

from nvfp4_plugins.samplers.draft_costs import ASYNCHRONOUS, Costs
from nvfp4_plugins.samplers.drafts import choose

BATCHES, CONTEXTS, DEPTH, MOST_ROWS, STEPS = (1, 2, 4, 8, 32, 64, 128, 256), (1024, 8192, 32768), 3, 1024, 16384
FREE = Costs(0, 0, 0, 0)


def gain(trace, batch, context, costs):
    generator, tokens, milliseconds = random.Random(0), 0, 0
    places = [generator.randrange(len(trace)) for _ in range(batch)]
    for _ in range(max(8, STEPS // batch)):
        entries = [trace[place % len(trace)] for place in places]
        chosen = choose([enumerate(chances) for _, chances in entries], [context] * batch, DEPTH, MOST_ROWS, costs)
        gained = [1 + min(right, len(draft)) for (right, _), draft in zip(entries, chosen, strict=True)]
        places, drafted = list(map(int.__add__, places, gained)), sum(map(len, chosen))
        tokens += sum(gained)
        milliseconds += costs.step_ms(batch, batch + drafted, (batch + drafted * costs.keys_read) * context)
    return tokens / milliseconds * FREE.step_ms(batch, batch, batch * context) / batch


def main():
    trace = [place for own in json.loads((FOLDER / "draft-trace.json").read_text())["results"] for place in own]
    print("modelled, at batch", *(f"{batch:5}" for batch in BATCHES))
    for context in CONTEXTS:
        print(f"context {context:10}", *(f"{gain(trace, batch, context, ASYNCHRONOUS):5.2f}" for batch in BATCHES))
    print("ideal, at     8192", *(f"{gain(trace, batch, 8192, FREE):5.2f}" for batch in BATCHES))


if __name__ == "__main__":
    main()
