"""The modelled gain of drafts by batch and context, which sets the drafter's limits. Nothing here is a measured speed.

It applies the drafter's own cost model to the trace of `draft_acceptance.py`, and adds the lookups' measured CPU time.
Both sides schedule synchronously, as an engine with drafts does even in steps that have none. The last row is
the limit that the acceptance itself sets.
"""

import json
import random
from unittest import mock

from results import FOLDER

from nvfp4_plugins.samplers import draft_costs, drafts

BATCHES, CONTEXTS, DEPTH, MOST_ROWS, STEPS = (1, 2, 4, 8, 32, 64, 128, 256), (1024, 8192, 32768), 4, 1024, 16384


def gain(trace, batch, context, lookup_ms):
    generator, tokens, milliseconds, step_ms = random.Random(0), 0, 0, draft_costs.step_ms
    places = [generator.randrange(len(trace)) for _ in range(batch)]
    for _ in range(max(8, STEPS // batch)):
        entries = [trace[place % len(trace)] for place in places]
        chosen = drafts.choose([enumerate(chances) for _, chances in entries], [context] * batch, DEPTH, MOST_ROWS)
        gained = [1 + min(right, len(draft)) for (right, _), draft in zip(entries, chosen, strict=True)]
        places, rows = list(map(int.__add__, places, gained)), batch + sum(map(len, chosen))
        tokens += sum(gained)
        milliseconds += (
            step_ms(batch, rows, rows * context) + drafts.VERIFICATION_MS * (rows > batch) + lookup_ms * batch
        )
    return tokens / milliseconds * step_ms(batch, batch, batch * context) / batch


def ideal_gain(trace, batch, context):
    """As if no CPU time showed, verifying were free, and a draft shared its request's read of the keys."""
    costs = {"_WORKER_MS": draft_costs._KEY_MS * batch * context, "_SCHEDULER_MS": 0, "_KEY_MS": 0}
    with mock.patch.multiple(draft_costs, **costs), mock.patch.object(drafts, "VERIFICATION_MS", 0):
        return gain(trace, batch, context, 0)


def main():
    traces, acceptance = (json.loads((FOLDER / f"draft-{name}.json").read_text()) for name in ("trace", "acceptance"))
    trace = [place for own in traces["results"] for place in own]
    lookup_ms = acceptance["results"]["ours, a group"]["microseconds a request"] / 1e3
    print("modelled, at batch", *(f"{batch:5}" for batch in BATCHES))
    for context in CONTEXTS:
        print(f"context {context:10}", *(f"{gain(trace, batch, context, lookup_ms):5.2f}" for batch in BATCHES))
    print("ideal, at     8192", *(f"{ideal_gain(trace, batch, 8192):5.2f}" for batch in BATCHES))


if __name__ == "__main__":
    main()
