"""The two passes over packed rows, through Megatron's pipeline schedules: scoring, and forming gradients."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor

from pppo_megatron.kernels.fused_head import FusedHead
from pppo_megatron.methods.objective import Objective
from pppo_megatron.model.backends import row_kernel, uses_transformer_engine
from pppo_megatron.model.cpu import megatron_device
from pppo_megatron.model.packing import Pack, balance, pack_sequences, sequence_length, share_prompts
from pppo_megatron.model.settings import ModelSettings
from pppo_megatron.types import Row, Scores
from pppo_megatron.world import World


@dataclass
class Passes:
    """Every rank passes the same rows, works on its share, and gets the whole result."""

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
        # The variable-length kernels that run on a GPU take no attention mask.
        self.shares_prompts = self.world.device.type == "cpu" and not uses_transformer_engine(self.settings)

    @torch.no_grad()
    def score(self, rows: list[Row]) -> list[Scores]:
        """The model's scores of each row's tokens, in the order of `rows`."""
        results: list[Tensor] = []

        def finish(hidden: Tensor, weight: Tensor, batch: Pack) -> Tensor:
            results.append(self.head.score(hidden, weight, batch.targets))
            return hidden.new_zeros(())

        numbers = self._run(rows, finish, forward_only=True)
        mine: dict[int, Scores] = {}
        if self._reports:
            parts = torch.cat(results).cpu().split([len(rows[number].tokens) for number in numbers])
            mine = {number: Scores(*part.numpy().T) for number, part in zip(numbers, parts, strict=True)}
        scores: dict[int, Scores] = {}
        for share in self.world.gather(mine):
            scores |= share
        return [scores[number] for number in range(len(rows))]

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

        self._run(rows, finish, forward_only=False)
        # This is the pass's one wait for the device.
        values = torch.stack(list(sums.values())).tolist() if sums else []
        totals: Counter[str] = Counter()
        for share in self.world.gather(dict(zip(sums, values, strict=True)) if self._reports else {}):
            totals.update(share)
        return dict(totals)

    def _micro_batches(self, rows: list[Row]) -> list[list[list[int]]]:
        """This rank's micro-batches. Each is a list of sequences, and each sequence a list of row numbers."""
        data = parallel_state.get_data_parallel_group()
        budget = self.settings.micro_batch_tokens
        alone = [[number] for number in range(len(rows))]
        sequences = share_prompts(rows, budget) if self.shares_prompts else alone
        lengths = [sequence_length([rows[number] for number in sequence]) for sequence in sequences]
        batches = balance(lengths, budget, data.size())[data.rank()]
        return [[sequences[number] for number in batch] for batch in batches]

    @megatron_device()
    def _run(
        self, rows: list[Row], finish: Callable[[Tensor, Tensor, Pack], Tensor], forward_only: bool
    ) -> list[int]:
        """Send this rank's share of `rows` through the model, and return their numbers in the order they went.

        On the last stage, `finish` takes a micro-batch's hidden states and the output weight, and gives its loss.
        """
        batches = self._micro_batches(rows)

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
        with decoder.register_forward_pre_hook(_rotate_by_position, with_kwargs=True):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=[self.model],
                num_microbatches=len(batches),
                seq_length=1,  # unused: the stages tell each other their shapes
                micro_batch_size=1,
                forward_only=forward_only,
            )
        return list(chain.from_iterable(chain.from_iterable(batches)))


def _unscaled(loss: Tensor) -> tuple[Tensor, Tensor, dict]:
    """Megatron's loss function. A token count of 0 stops it from dividing the gradient by anything."""
    return loss.clone(), torch.zeros((), dtype=torch.int, device=loss.device), {}


def _rotate_by_position(decoder: Any, arguments: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict]:
    """Megatron's RoPE ignores `position_ids`, but takes a table that has a row of angles for each token."""
    positions = keywords["packed_seq_params"].position_ids
    if positions is not None:
        keywords["rotary_pos_emb"] = keywords["rotary_pos_emb"][positions]
    return arguments, keywords
