"""The two passes over packed rows, through Megatron's pipeline schedules: scoring, and forming gradients."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor

from pppo_megatron.arrays import with_arrays, with_lists
from pppo_megatron.kernels.fused_head import FusedHead
from pppo_megatron.methods.objective import Objective
from pppo_megatron.model.backends import row_kernel, uses_transformer_engine
from pppo_megatron.model.cpu import megatron_device
from pppo_megatron.model.cpu_bfloat16 import fast_products
from pppo_megatron.model.packing import Pack, balance, pack_sequences, sequence_length, share_prompts
from pppo_megatron.model.settings import ModelSettings
from pppo_megatron.types import Row, Scores
from pppo_megatron.world import World


class _Share(NamedTuple):
    """The work of the ranks that hold one copy of the model."""

    batches: list[list[list[int]]]
    """Micro-batches. Each is a list of sequences, and each sequence a list of row numbers."""
    rows: dict[int, Row]
    """By number, in the order of `batches`."""


@dataclass
class Passes:
    """All ranks call these together. Only the leader's rows are read: it sends each rank the share that it works on."""

    model: Any
    settings: ModelSettings
    temperature: float
    world: World

    def __post_init__(self) -> None:
        self.group = parallel_state.get_tensor_model_parallel_group()
        kernel = row_kernel(self.settings)
        self.head = FusedHead(self.group, self.temperature, self.settings.head_chunk_tokens, kernel)
        # Sequence parallelism gives each rank an equal share of the tokens, and FP8 needs a multiple of 16.
        self._multiple = self.group.size() * (16 if uses_transformer_engine(self.settings) else 1)
        self._reports = parallel_state.is_pipeline_last_stage() and self.group.rank() == 0
        self._data_ranks = self.world.gather_on_leader(parallel_state.get_data_parallel_rank())
        # The variable-length kernels that run on a GPU take no attention mask.
        self.shares_prompts = self.world.device.type == "cpu" and not uses_transformer_engine(self.settings)

    @torch.no_grad()
    def score(self, rows: list[Row]) -> list[Scores]:
        """The model's scores of each row's tokens, in the order of `rows`, on the leader. Other ranks get none."""
        results: list[Tensor] = []

        def finish(hidden: Tensor, weight: Tensor, batch: Pack) -> Tensor:
            results.append(self.head.score(hidden, weight, batch.targets))
            return hidden.new_zeros(())

        share = self._own_share(rows)
        self._run(share, finish, forward_only=True)
        report = (list(share.rows), torch.cat(results).cpu().numpy()) if self._reports else None
        scores: dict[int, Scores] = {}
        for numbers, values in filter(None, self.world.gather_on_leader(report)):
            start = 0
            for number in numbers:
                end = start + len(rows[number].tokens)
                scores[number] = Scores(*values[start:end].T)
                start = end
        return [scores[number] for number in range(len(scores))]

    def add_gradients(self, rows: list[Row], objective: Objective, entropy: bool = False) -> dict[str, float]:
        """Add the loss's gradient to each parameter's `main_grad`, and return the objective's sums.

        With `entropy`, the objective also gets the policy's entropy at each token, as the term `entropy`.
        """
        sums: dict[str, Tensor] = {}

        def finish(hidden: Tensor, weight: Tensor, batch: Pack) -> Tensor:
            def loss(log_probs: Tensor, chunk: slice, entropies: Tensor | None = None) -> Tensor:
                terms = {name: term[chunk] for name, term in batch.terms.items()}
                if entropies is not None:
                    terms["entropy"] = entropies
                parts = objective(log_probs, terms)
                for name, part in parts.items():
                    sums[name] = sums.get(name, 0) + part.detach().double()
                return parts["loss"]

            with torch.no_grad():
                gradient = self.head.train(hidden, weight, batch.targets, loss, entropy)
            # The derivative of this product hands `gradient` to the layers below.
            return (hidden * gradient).sum()

        self._run(self._own_share(rows), finish, forward_only=False)
        # This is the pass's one wait for the device.
        values = torch.stack(list(sums.values())).tolist() if sums else []
        totals: Counter[str] = Counter()
        for share in self.world.gather(dict(zip(sums, values, strict=True)) if self._reports else {}):
            totals.update(share)
        return dict(totals)

    def _own_share(self, rows: list[Row]) -> _Share:
        """This rank's part of the leader's rows."""
        shares = self._divide(rows) if self.world.leads else []
        batches, own = self.world.scatter([shares[data_rank] for data_rank in self._data_ranks])
        return _Share(batches, {number: with_lists(row) for number, row in own.items()})

    def _divide(self, rows: list[Row]) -> list[_Share]:
        """A share for each data-parallel rank, ready to be sent."""
        budget = self.settings.micro_batch_tokens
        alone = [[number] for number in range(len(rows))]
        sequences = share_prompts(rows, budget) if self.shares_prompts else alone
        lengths = [sequence_length([rows[number] for number in sequence]) for sequence in sequences]
        shares = []
        for of_rank in balance(lengths, budget, parallel_state.get_data_parallel_world_size()):
            batches = []
            for batch in of_rank:
                batches.append([sequences[number] for number in batch])
            numbers = chain.from_iterable(chain.from_iterable(batches))
            shares.append(_Share(batches, {number: with_arrays(rows[number]) for number in numbers}))
        return shares

    @megatron_device()
    def _run(
        self, share: _Share, finish: Callable[[Tensor, Tensor, Pack], Tensor], forward_only: bool
    ) -> None:
        """Send this rank's share through the model.

        On the last stage, `finish` takes a micro-batch's hidden states and the output weight, and gives its loss.
        """
        batches, rows = share

        def to_head(
            hidden_states: Tensor, output_layer: Any, output_weight: Any, context: Pack, **_: Any
        ) -> Tensor:
            if self.group.size() > 1:  # its backward also sums the vocabulary slices' gradients, exactly once
                hidden_states = tensor_parallel.gather_from_sequence_parallel_region(
                    hidden_states, group=self.group
                )
            weight = output_layer.weight if output_weight is None else output_weight
            return finish(hidden_states[context.predictors, 0], weight, context)

        def forward(remaining: Iterator[list[list[int]]], model: Any) -> tuple[Tensor, Callable]:
            sequences = [[rows[number] for number in sequence] for sequence in next(remaining)]
            batch = pack_sequences(sequences, self._multiple, self.world.device)
            hooks = {"output_processor": to_head, "output_processor_context": batch}
            return model(batch.ids, None, None, packed_seq_params=batch.boundaries, **hooks), _unscaled

        decoder = get_attr_wrapped_model(self.model, "decoder")
        with (
            decoder.register_forward_pre_hook(_rotate_by_position, with_kwargs=True),
            fast_products(decoder.config.params_dtype, self.world.device),
        ):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=[self.model],
                num_microbatches=len(batches),
                seq_length=1,  # unused: the stages tell each other their shapes
                micro_batch_size=1,
                forward_only=forward_only,
            )


def _unscaled(loss: Tensor) -> tuple[Tensor, Tensor, dict]:
    """Megatron's loss function. A token count of 0 stops it from dividing the gradient by anything."""
    return loss.clone(), torch.zeros((), dtype=torch.int, device=loss.device), {}


def _rotate_by_position(decoder: Any, arguments: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict]:
    """Megatron's RoPE ignores `position_ids`, but takes a table that has a row of angles for each token."""
    positions = keywords["packed_seq_params"].position_ids
    if positions is not None:
        keywords["rotary_pos_emb"] = keywords["rotary_pos_emb"][positions]
    return arguments, keywords
