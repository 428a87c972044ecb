"""SGLang's speculative worker for our drafts. It verifies them in an ordinary decode step.

Each drafted token is one more row of the batch, with its request's pages, so the step replays the usual decode graphs.
The sampler draws a token in every row, and a request keeps its tokens up to the first that differs from the draft.
"""

import dataclasses
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from ..drafts import Drafts
from ..frozen import replaced
from .windows import window_slots

_SAMPLING = "temperatures", "top_ps", "top_ks", "min_ps", "logit_bias"
_LISTS = "reqs", "top_logprobs_nums", "token_ids_logprobs", "multimodal_inputs"


def _as_rows(step: Any, drafts: list[list[int]], pool: Any) -> Any:
    """Returns the decode step with a row for each drafted token, after that of its request, and records their slots."""
    rows = [
        (owner, place, token)
        for owner, (request, draft) in enumerate(zip(step.reqs, drafts, strict=True))
        for place, token in enumerate((request.output_ids[-1], *draft))
    ]
    table = torch.tensor(list(zip(*rows)))
    owners, places, tokens = table.to(step.seq_lens.device, non_blocking=True)
    lengths, lengths_cpu = step.seq_lens[owners] + places, step.seq_lens_cpu[table[0]] + table[1]
    requests, slots = step.req_pool_indices[owners], step.out_cache_loc[owners] + places
    pool.write((requests, lengths - 1), slots.int())
    if (moved := window_slots()) is not None:
        moved[slots] = moved[step.out_cache_loc[owners]] + places
    sampling = {name: value[owners] for name in _SAMPLING if (value := getattr(step.sampling_info, name)) is not None}
    return dataclasses.replace(
        step,
        input_ids=tokens,
        req_pool_indices=requests,
        out_cache_loc=slots,
        seq_lens=lengths,
        orig_seq_lens=lengths.int(),
        seq_lens_cpu=lengths_cpu,
        seq_lens_sum=int(lengths_cpu.sum()),
        sampling_info=dataclasses.replace(step.sampling_info, **sampling),
        **{name: [values[owner] for owner, *_ in rows] for name in _LISTS if (values := getattr(step, name))},
    )


def _append(request: Any, token: int, think_end: int | None) -> None:
    """Gives a request its next token. SGLang's scheduler leaves this to a speculative worker."""
    request.output_ids.append(token)
    if request.require_reasoning and think_end is not None:
        request.update_reasoning_tokens(token, think_end)
    request.check_finished()
    if request.grammar is not None and not request.finished():
        try:
            request.grammar.accept_token(token)
        except ValueError as error:  # an uncaught error would end the scheduler
            request.to_finish = FINISH_ABORT(str(error))


def _append_logprobs(request: Any, token: int, logprob: float, output: Any, row: int) -> None:
    request.output_token_logprobs_val.append(logprob)
    request.output_token_logprobs_idx.append(token)
    if request.top_logprobs_num > 0:
        request.output_top_logprobs_val.append(output.next_token_top_logprobs_val[row].tolist())
        request.output_top_logprobs_idx.append(output.next_token_top_logprobs_idx[row].tolist())
    if request.token_ids_logprob is not None:
        request.output_token_ids_logprobs_val.append(output.next_token_token_ids_logprobs_val[row].tolist())
        request.output_token_ids_logprobs_idx.append(output.next_token_token_ids_logprobs_idx[row])


def _verify(batch: Any, drafts: list[list[int]], result: Any) -> list[int]:
    """Gives each request the tokens that it keeps. Returns how many of each draft's tokens were accepted."""
    output, tokens = result.logits_output, result.next_token_ids.tolist()
    logprobs = output.next_token_logprobs.tolist() if batch.return_logprob else []
    first, counts = 0, []
    for request, draft in zip(batch.reqs, drafts, strict=True):
        for row, drafted in enumerate((*draft, None), first):
            _append(request, tokens[row], batch.model_config.think_end_id)
            if request.return_logprob:
                _append_logprobs(request, tokens[row], logprobs[row], output, row)
            if request.finished() or tokens[row] != drafted:
                break
        counts.append(row - first)
        first += 1 + len(draft)
    return counts


def _commit(batch: Any, counts: list[int], result: Any) -> None:
    """Adds the accepted tokens' keys to their sequences. Those of rejected tokens are overwritten by later steps."""
    for request, count in zip(batch.reqs, counts, strict=True):
        request.kv_committed_len += count
        request.kv_allocated_len += count
        request.spec_verify_ct += 1
        request.spec_num_correct_drafts += count
        request.update_spec_correct_drafts_histogram(count)
    result.num_correct_drafts, result.num_correct_drafts_per_req_cpu = sum(counts), counts
    if len(result.next_token_ids) > len(counts):
        table = torch.tensor([counts, [request.output_ids[-1] for request in batch.reqs]])
        accepted, result.next_token_ids = table.to(batch.seq_lens.device, non_blocking=True)
        batch.seq_lens += accepted
        batch.orig_seq_lens += accepted
        batch.seq_lens_cpu += table[0]
        batch.seq_lens_sum += sum(counts)


class DraftWorker:
    """Runs each batch on the target worker, with drafts in its decode steps. Every rank makes the same drafts."""

    def __init__(self, server_args: Any, target_worker: Any, **unused: Any) -> None:
        self._target = target_worker
        # SGLang's scheduler reads these two from any speculative worker.
        self.model_runner, self.model_config = target_worker.model_runner, target_worker.model_config
        graphs = self.model_runner.graph_runner
        most_rows = graphs.max_bs if graphs else target_worker.max_running_requests
        self.drafts = Drafts(server_args.speculative_num_draft_tokens - 1, most_rows)
        self._running: list[Any] = []

    def forward_batch_generation(self, batch: Any) -> Any:
        """Runs a `ScheduleBatch`, and returns SGLang's `GenerationBatchResult`."""
        if not batch.forward_mode.is_decode():
            return self._target.forward_batch_generation(batch.get_model_worker_batch())
        # SGLang skips this under speculation. It gives each request the slot of one token.
        with replaced(batch, "spec_algorithm", SpeculativeAlgorithm.NONE):
            batch.prepare_for_decode()
        step, drafts = batch.get_model_worker_batch(), self._propose(batch)
        if any(drafts):
            step = _as_rows(step, drafts, batch.req_to_token_pool)
        result = self._target.forward_batch_generation(step)
        _commit(batch, _verify(batch, drafts, result), result)
        return result

    def _propose(self, batch: Any) -> list[list[int]]:
        self._follow(batch.reqs)
        # Penalties and grammars depend on the tokens before a row, and SGLang reads one hidden state for each request.
        if batch.sampling_info.penalizer_orchestrator.is_required or batch.has_grammar or batch.return_hidden_states:
            return [[] for _ in batch.reqs]
        drafts = self.drafts.propose(batch.reqs)
        for request, draft in zip(batch.reqs, drafts, strict=True):
            # A draft ends with the request's last page, so it needs no slot that would have to be allocated or freed.
            left = request.sampling_params.max_new_tokens - len(request.output_ids) - 1
            del draft[min(left, -request.seqlen % self.model_runner.page_size) :]
        return drafts

    def _follow(self, requests: list[Any]) -> None:
        """Tells the drafter which requests run. It keeps their order, which is the same on every rank."""
        running = set(requests)
        for request in self._running:
            if request not in running:
                self.drafts.finish(request)
        for request in requests:
            if request not in self.drafts:
                self.drafts.start(request, request.origin_input_ids, request.output_ids)
        self._running = list(requests)

    def clear_cache_pool(self) -> None:
        """Frees the indexes. SGLang calls this as it flushes its cache, when no request runs."""
        self._follow([])

    def update_weights_from_tensor(self, request: Any) -> tuple[bool, str]:
        """Updates the target, as SGLang calls only the speculative worker for this kind of update."""
        return self._target.update_weights_from_tensor(request)

    def update_weights_from_disk(self, request: Any) -> tuple[bool, str]:
        """Does nothing, as SGLang has updated the target and there is no draft model."""
        return True, "Succeeded to update model weights."

    update_weights_from_ipc = update_weights_from_disk
