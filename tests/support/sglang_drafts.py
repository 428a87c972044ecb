"""An SGLang engine whose scheduler records the drafts that it verifies, and takes a plan of what to change in them."""

import contextlib
import json
import random
import tempfile
from pathlib import Path

from sglang.srt.entrypoints import engine
from sglang.srt.managers import scheduler

from nvfp4_plugins.patch_points import wraps


def _run_scheduler(server_args, *arguments, **keywords):
    from nvfp4_plugins.samplers.sglang import draft_worker

    if server_args.grammar_backend == "xgrammar":  # SGLang does not call xgrammar's kernel for CPUs
        import xgrammar
        from sglang.srt.constrained.xgrammar_backend import XGrammarGrammar

        XGrammarGrammar.apply_vocab_mask = lambda _, logits, vocab_mask: xgrammar.apply_token_bitmask_inplace(
            logits, vocab_mask
        )

    plan, steps, coin = {}, [], random.Random(0)

    @wraps(draft_worker.Drafts, "propose")
    def _(propose, drafts, requests):
        if "script" in plan:
            return [plan["script"][len(request.output_ids) :][: drafts.depth] for request in requests]
        return propose(drafts, requests)

    @wraps(draft_worker, "_verify")
    def _(verify, batch, drafts, result):
        for row, token in enumerate(token for draft in drafts for token in (*draft, None)):
            if token is not None and coin.random() < plan.get("leniency", 0):
                result.next_token_ids[row] = token
        texts = [request.origin_input_ids + request.output_ids for request in batch.reqs]
        counts = verify(batch, drafts, result)
        drafted = [entry for entry in zip(texts, drafts, counts) if entry[1]]
        facts = {"graph": result.can_run_cuda_graph, "retractions": sum(own.retraction_count for own in batch.reqs)}
        steps.append({"batch": len(drafts), "drafted": drafted, **facts})
        return counts

    def begin(own, retract=False, largest_batch=64, **changes):
        scheduler.TEST_RETRACT, own.draft_worker.drafts.largest_batch = retract, largest_batch
        plan.clear(), steps.clear(), plan.update(changes)

    def report(own, folder):
        free = own.token_to_kv_pool_allocator.available_size() + own.tree_cache.evictable_size()
        found = {"steps": steps, "held": own.max_total_num_tokens - free, "entries": own.draft_worker.drafts.entries}
        Path(folder, str(own.tp_rank)).write_text(json.dumps(found))
        begin(own)

    scheduler.Scheduler.begin, scheduler.Scheduler.report = begin, report
    engine.run_scheduler_process(server_args, *arguments, **keywords)


class Engine(engine.Engine):
    run_scheduler_process_func = staticmethod(_run_scheduler)

    @contextlib.contextmanager
    def watch(self, **plan):
        """Fills a report. Its `drafted` has each draft with the text before it and the number of tokens accepted.

        `script` is drafted as every response, `leniency` is the chance that a drafted token is accepted undrawn, and
        `retract` has SGLang retract a request every few steps.
        """
        self.collective_rpc("begin", **plan)
        yield (report := {})
        with tempfile.TemporaryDirectory() as folder:
            self.collective_rpc("report", folder=folder)
            first, *others = (json.loads(path.read_text()) for path in Path(folder).iterdir())
        assert all(other == first for other in others) and first["held"] == 0
        report |= {**first, "drafted": [entry for step in first["steps"] for entry in step["drafted"]]}
