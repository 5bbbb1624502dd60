"""Drafts inside an SGLang server, as a speculative algorithm that our plug-in registers.

A pass computes each row's pending token and its drafts. Every one of those positions is then drawn from the
request's seed and the position, exactly as SGLang draws without drafts, and a draft is accepted if it equals
the draw before it. So drafts change how many tokens a pass yields, and never which.

SGLang's own n-gram worker cannot be used: it ignores seeds, and on a CPU it verifies greedily at any temperature.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.sampler import multinomial_with_seed, top_k_top_p_min_p_filter_sorted_probs_torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import attention_backends, get_spec
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.spec_utils import record_stream_for_v2_verify
from sglang.srt.utils.device import async_h2d
from torch import Tensor

from pppo_megatron.rollout.drafts import Drafter, Text
from pppo_megatron.rollout.sglang import plugin

DRAWN_AT_ONCE = 512
"""Positions. A draw holds several copies of its logits, and this keeps them to what SGLang leaves room for."""


class DraftingWorker(BaseSpecWorker):
    """Stands between SGLang's scheduler and its model. Each tensor-parallel rank has one, and all draft alike."""

    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        super().__init__()
        if attention_backends()[1] not in plugin.BACKENDS:
            raise ValueError(f"these drafts need --decode-attention-backend={plugin.SHARED_BACKEND}")
        self._target_worker = target_worker
        self._draft_worker = None  # there is no draft model
        self.model_runner = target_worker.model_runner
        self.device = torch.device(self.model_runner.device)
        self.queries: int = get_spec().speculative_num_draft_tokens
        self.drafter = Drafter()
        self.texts: dict[int, Text] = {}
        """By a request's row in SGLang's table of slots. The next request to get that row replaces it."""

    def forward_batch_generation(
        self, batch: Any, on_publish: Callable[[Tensor], None] | None = None, pp_proxy_tensors: None = None
    ) -> Any:
        record_stream_for_v2_verify(batch, None, torch.get_device_module(self.device).current_stream())
        # SGLang leaves the seeds out under any speculation. It gives a random one to a request that has none.
        seeds = [_seed(request) for request in batch.reqs]
        batch.sampling_info.sampling_seeds = async_h2d(seeds, dtype=torch.int64, device=self.device)
        if batch.forward_mode.is_decode():
            result, tokens, gained = self._decode(batch)
            lengths = batch.seq_lens + gained
        else:
            result, tokens, gained = self._prefill(batch)
            lengths = batch.seq_lens.clone()
        if on_publish:
            on_publish(lengths)
        # The scheduler filters and merges these with its rows, and hands them to the next pass.
        handed_on = NgramVerifyInput(
            draft_token_num=self.queries,
            new_seq_lens=lengths,
            accept_tokens=tokens.flatten(),
            accept_lens=gained,
        )
        return GenerationBatchResult(
            logits_output=result.logits_output,
            next_token_ids=result.next_token_ids,
            can_run_cuda_graph=result.can_run_cuda_graph,
            routed_experts_output=result.routed_experts_output,
            accept_lens=gained,
            new_seq_lens=lengths,
            next_draft_input=handed_on,
            speculative_num_draft_tokens=self.queries,
        )

    def _prefill(self, batch: Any) -> tuple[Any, Tensor, Tensor]:
        """The model's result, the drawn tokens as [rows, queries], and how many of each row's count: one."""
        result = self.target_worker.forward_batch_generation(batch)
        for request, row in zip(batch.reqs, batch.req_pool_indices_cpu.tolist(), strict=True):
            self.texts[row] = _text(request)
        tokens = result.next_token_ids.to(torch.int32)[:, None].repeat(1, self.queries)
        return result, tokens, torch.ones(len(tokens), dtype=torch.int32, device=self.device)

    def _decode(self, batch: Any) -> tuple[Any, Tensor, Tensor]:
        """As `_prefill`, where each row gains one token and its accepted drafts."""
        inputs = async_h2d(self._draft(batch), dtype=torch.int64, device=self.device)
        places = batch.seq_lens[:, None] + torch.arange(self.queries, device=self.device)
        slots = batch.req_to_token_pool.req_to_token[batch.req_pool_indices[:, None], places]
        # Drafts may run past the context. What is drawn there is dropped, but needs a rotary embedding.
        positions = places.clamp(max=self.model_runner.model_config.context_len - 1)
        # The scheduler undoes these changes after the pass.
        batch.forward_mode = ForwardMode.TARGET_VERIFY
        batch.input_ids = inputs.flatten()
        batch.out_cache_loc = slots.flatten().long()
        batch.spec_info = NgramVerifyInput(
            draft_token=batch.input_ids,
            positions=positions.flatten(),
            draft_token_num=self.queries,
            new_seq_lens=batch.seq_lens,
        )
        verify = self.model_runner.sampling_pipeline.bind_verify(batch, VerifyRows.block(inputs, positions))
        if verify.needs_host_tree:
            raise ValueError("these drafts work with neither grammars nor custom logit processors")
        result = self.target_worker.forward_batch_generation(batch, is_verify=True)

        logits, sampling = verify.adjust(result.logits_output, host_tree=None, barrier=None)
        tokens = draw(logits, positions, sampling)
        accepted = (inputs[:, 1:] == tokens[:, :-1]).cumprod(1).sum(1)
        gained = (accepted + 1).to(torch.int32)
        outcome = BlockAccept(
            tokens=tokens,
            accept_lens=gained,
            num_correct_drafts=accepted,
            bonus_tokens=tokens.gather(1, accepted[:, None])[:, 0],
            new_seq_lens=batch.seq_lens + gained,
        )
        verify.commit(outcome, logits_output=result.logits_output)  # which adds the log-probs
        result.next_token_ids = tokens.flatten()
        return result, tokens, gained

    def _draft(self, batch: Any) -> list[list[int]]:
        """Each row's pending token and its drafts.

        The last pass's tokens come from the device, as the scheduler may not have added them to the requests yet.
        """
        last_pass = batch.spec_info
        drawn = last_pass.accept_tokens.view(-1, self.queries).tolist()
        texts = [self.texts[row] for row in batch.req_pool_indices_cpu.tolist()]
        for text, tokens, gained in zip(texts, drawn, last_pass.accept_lens.tolist(), strict=True):
            text.tokens += tokens[:gained]
        self.drafter.learn(texts)
        drafts = self.drafter.draft(texts, self.queries - 1).tokens.tolist()
        return [[text.tokens[-1], *guesses] for text, guesses in zip(texts, drafts, strict=True)]


def _seed(request: Any) -> int:
    seed = request.sampling_params.sampling_seed
    return (request.filler_seed or 0) if seed is None else seed


def _text(request: Any) -> Text:
    """A request at its prefill. It already has output if the server ran short of memory and took its KV away."""
    hints = request.sampling_params.custom_params or {}
    tokens = [*request.origin_input_ids, *request.output_ids]
    seen_before = hints.get("seen") or request.output_ids
    return Text(hints.get("question", 0), tokens, learned=len(tokens) if seen_before else 0)


def draw(logits: Tensor, positions: Tensor, sampling: Any) -> Tensor:
    """The token that SGLang's seeded sampler draws after each of `positions`, which is [rows, queries].

    With top-k, that sampler sorts the whole vocabulary. The k likeliest tokens are enough, and give the same
    draw unless two of them are exactly as likely.
    """
    queries = positions.shape[1]
    facts = sampling.facts
    drawn = []
    for part in _slices(positions.numel(), DRAWN_AT_ONCE):
        rows = torch.arange(part.start, part.stop, device=logits.device) // queries
        noise_keys = sampling.sampling_seeds[rows], positions.flatten()[part]
        tempered = logits[part] / sampling.temperatures[rows]
        if not facts.truncates:
            drawn.append(multinomial_with_seed(tempered, *noise_keys))
            continue
        vocabulary = logits.shape[1]
        chances, tokens = tempered.softmax(1).topk(min(facts.max_top_k or vocabulary, vocabulary))
        limits = sampling.top_ks[rows], sampling.top_ps[rows], sampling.min_ps[rows]
        top_k_top_p_min_p_filter_sorted_probs_torch(chances, *limits, facts.need_min_p)
        drawn.append(tokens.gather(1, multinomial_with_seed(chances.double().log(), *noise_keys)))
    return torch.cat(drawn).view_as(positions).to(torch.int32)


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
