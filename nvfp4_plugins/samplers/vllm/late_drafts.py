"""Our drafts under vLLM's asynchronous scheduling, which prepares a step before the one before it has ended.

The scheduler reserves a few rows for each request's draft. The worker prepares the step as usual, and only then waits
for the last step's tokens, looks the drafts up and launches the model. So the GPU waits for the lookups alone.
A reserved row without a draft is idle: it reads no keys, on one rank no experts, and its token is never accepted.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.worker import gpu_model_runner

from ...patch_points import wraps
from ..drafts import Drafts
from ..frozen import replaced

_IDLE, _NOT_RESERVED = -1, -2
_MOVE_ON = "update_num_computed_tokens_for_batch_change"


class _Sampled(NamedTuple):
    """A step's tokens on their way to the CPU. `tokens` is [requests, most tokens], with -1 for the rejected ones."""

    rows: dict[str, int]
    tokens: Tensor
    arrival: Any


class LateDrafts:
    """Fills the rows that the scheduler has reserved for drafts, in one model runner."""

    def __init__(self, runner: Any, drafts: Drafts) -> None:
        self._runner, self._drafts = runner, drafts
        self._responses: dict[str, list[int]] = {}
        """Under asynchronous scheduling, the runner's own lists have placeholders for the sampled tokens."""
        self._sampled: _Sampled | None = None
        self._counts: list[int] = []
        """How many tokens each request kept in the step that was collected last."""
        self._reserved: dict[str, list[int]] = {}
        self._proposed: list[list[int]] = []
        self._layout: tuple[bytes, Any] = b"", None
        self._ids = torch.full((runner.max_num_tokens,), _NOT_RESERVED, dtype=torch.int32, device=runner.device)
        self._staged = torch.empty_like(self._ids, device="cpu", pin_memory=self._ids.is_cuda)

        runner.get_model().register_forward_pre_hook(self._insert, with_kwargs=True)
        runner._copy_draft_token_ids_to_cpu = lambda *arguments, **options: None  # they do not exist yet by then
        runner._get_valid_sampled_token_count = self._collect
        wraps(runner, "execute_model")(self._begin)
        wraps(runner, "_calc_spec_decode_metadata")(self._lay_out)
        wraps(runner, "_model_forward")(self._forward)
        wraps(runner, "_sample")(self._sample)
        wraps(runner, "_bookkeeping_sync")(self._advance)
        wraps(runner, "sample_tokens")(self._end)

    def _begin(self, own: Any, step: Any, *arguments: Any, **options: Any) -> Any:
        for name in step.finished_req_ids:
            self._responses.pop(name, None)
        self._reserved = step.scheduled_spec_decode_tokens
        advance = functools.partial(self._move_on, getattr(gpu_model_runner, _MOVE_ON))
        with replaced(gpu_model_runner, _MOVE_ON, advance):
            return own(step, *arguments, **options)

    def _move_on(
        self, own: Any, computed: Tensor, accepted: Tensor, previous: Tensor, kept: Tensor, *rest: Any
    ) -> None:
        """Adds the kept tokens to each request's position. An unchanged batch spares the CPU vLLM's compiled way."""
        runner, count = self._runner, len(previous)
        same = runner.prev_positions.np[:count].tolist() == list(range(count))
        if same and runner.prev_num_draft_tokens.np[:count].all():
            computed[:count].add_(kept[:count])
        else:
            own(computed, accepted, previous, kept, *rest)

    def _lay_out(self, own: Any, reserved: Any, ends: Any) -> Any:
        """Reuses the runner's indices of the reserved rows, which change only with the batch."""
        if (key := reserved.tobytes() + ends.tobytes()) != self._layout[0]:
            self._layout = key, own(reserved, ends)
        return self._layout[1]

    def _collect(self) -> list[int]:
        """Waits for the last sampled step's tokens, and adds them to the responses. Returns their counts."""
        if (sampled := self._sampled) is not None:
            self._sampled = None
            sampled.arrival.synchronize()
            tokens = [row if row[-1] >= 0 else row[: row.index(-1)] for row in sampled.tokens.tolist()]
            self._counts = list(map(len, tokens))
            for name, row in sampled.rows.items():
                if (response := self._responses.get(name)) is not None:
                    response += tokens[row]
        return self._counts

    def _forward(self, own: Any, *arguments: Any, **options: Any) -> Any:
        if not self._reserved:
            return own(*arguments, **options)
        batch = self._runner.input_batch
        names = [name for name in batch.req_ids if name in self._reserved and name in self._responses]
        sizes = [len(self._reserved.get(name, ())) for name in batch.req_ids]
        ends = self._runner.query_start_loc.np[1 : len(sizes) + 1].tolist()
        ids, staged = self._ids[: ends[-1]], self._staged[: ends[-1]]
        view, depth = staged.numpy(), max(sizes)
        row_ids = [_NOT_RESERVED] * ends[-1]
        for end, size in zip(ends, sizes, strict=True):
            row_ids[end - size : end] = [_IDLE] * size
        rows = [batch.req_id_to_index[name] for name in names]

        # From here to the launch the GPU waits.
        self._collect()
        for row, draft in zip(rows, self._drafts.look_up(names, depth), strict=True):
            first, count = ends[row] - sizes[row], min(len(draft), sizes[row])
            row_ids[first : first + count] = draft[:count]
        view[:] = row_ids
        ids.copy_(staged, non_blocking=True)
        hidden = own(*arguments, **options)

        ids.fill_(_NOT_RESERVED)
        self._proposed = [row_ids[end - size : end] for end, size in zip(ends, sizes, strict=True)]
        return hidden

    def _insert(self, model: Any, arguments: Any, options: dict[str, Any]) -> None:
        """Puts the drafts into the model's inputs. It is part of each CUDA graph, so the CPU does not launch it."""
        inputs = options["input_ids"]
        ids = self._ids[: len(inputs)]
        torch.where(ids == _NOT_RESERVED, inputs, ids, out=inputs)
        idle = ids == _IDLE
        for batch in {id(batch): batch for batch in (get_forward_context().attn_metadata or {}).values()}.values():
            if batch.sequences.longest_query == 1:  # each row is a sequence of its own
                batch.slots.masked_fill_(idle[: len(batch.slots)], -1)
                batch.sequences.key_counts.masked_fill_(idle[: len(batch.slots)], 0)

    def _sample(self, own: Any, logits: Tensor, metadata: Any) -> Any:
        """Tells the verifier and the penalties what was drafted."""
        if metadata is not None:
            for listed, draft in zip(self._runner.input_batch.spec_token_ids, self._proposed):
                listed[:] = draft
            tokens = torch.tensor([token for draft in self._proposed for token in draft], dtype=torch.int32)
            metadata.draft_token_ids = tokens.to(self._ids.device, non_blocking=True)
        return own(logits, metadata)

    def _advance(self, own: Any, step: Any, output: Any, *arguments: Any) -> Any:
        """Gives the runner each request's number of new tokens and the last of them, for the next step's inputs."""
        if (tokens := output.sampled_token_ids).shape[1] > 1:
            counts = self._runner.valid_sampled_token_count_gpu = (tokens >= 0).sum(1)
            self._runner.input_batch.prev_sampled_token_ids = tokens.gather(1, counts[:, None] - 1)
        return own(step, output, *arguments)

    def _end(self, own: Any, *arguments: Any, **options: Any) -> Any:
        """Indexes the earlier steps' tokens while the GPU runs this one."""
        output = own(*arguments, **options)
        if not hasattr(output, "async_copy_ready_event"):  # no step has run
            return output
        self._collect()
        rows = self._runner.input_batch.prev_req_id_to_index
        for name in rows:
            if name not in self._responses:
                response = self._responses[name] = []
                self._drafts.start(name, self._runner.requests[name].prompt_token_ids or (), response)
        self._sampled = _Sampled(rows, output.sampled_token_ids_cpu, output.async_copy_ready_event)
        self._drafts.catch_up(list(rows))
        return output
