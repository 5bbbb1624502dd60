"""The two passes over packed rows, through Megatron's pipeline schedules: scoring, and forming gradients."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from pppo_megatron.kernels.fused_head import FusedHead
from pppo_megatron.methods.objective import Objective
from pppo_megatron.model.backends import row_kernel, uses_transformer_engine
from pppo_megatron.model.cpu import megatron_device
from pppo_megatron.model.packing import Pack, balance, pack, row_length
from pppo_megatron.model.settings import ModelSettings
from pppo_megatron.types import Row
from pppo_megatron.world import World


class Scores(NamedTuple):
    """One value for each of a row's tokens."""

    log_probs: np.ndarray
    entropy: np.ndarray
    self_certainty: np.ndarray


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

    @torch.no_grad()
    def score(self, rows: list[Row]) -> list[Scores]:
        results: list[Tensor] = []

        def finish(hidden: Tensor, weight: Tensor, batch: Pack) -> Tensor:
            results.append(self.head.score(hidden, weight, batch.targets))
            return hidden.new_zeros(())

        numbers = self._run(rows, finish, forward_only=True)
        mine: dict[int, Scores] = {}
        if self._reports:
            parts = torch.cat(results).cpu().split([len(rows[number].tokens) for number in numbers])
            mine = {number: Scores(*part.numpy().T) for number, part in zip(numbers, parts, strict=True)}
        scores = {number: score for share in self.world.gather(mine) for number, score in share.items()}
        return [scores[number] for number in range(len(rows))]

    def add_gradients(self, rows: list[Row], objective: Objective) -> dict[str, float]:
        """Add the loss's gradient to each parameter's `main_grad`, and return the objective's sums."""
        sums: dict[str, Tensor] = {}

        def finish(hidden: Tensor, weight: Tensor, batch: Pack) -> Tensor:
            def loss(log_probs: Tensor, chunk: slice) -> Tensor:
                parts = objective(log_probs, {name: term[chunk] for name, term in batch.terms.items()})
                sums.update(
                    {name: sums.get(name, 0) + part.detach().double() for name, part in parts.items()}
                )
                return parts["loss"]

            with torch.no_grad():
                gradient = self.head.train(hidden, weight, batch.targets, loss)
            return (hidden * gradient).sum()  # whose derivative hands `gradient` to the layers below

        self._run(rows, finish, forward_only=False)
        totals: Counter[str] = Counter()
        values = (
            torch.stack(list(sums.values())).tolist() if sums else []
        )  # the pass's one wait for the device
        for share in self.world.gather(dict(zip(sums, values, strict=True)) if self._reports else {}):
            totals.update(share)
        return dict(totals)

    @megatron_device()
    def _run(
        self, rows: list[Row], finish: Callable[[Tensor, Tensor, Pack], Tensor], forward_only: bool
    ) -> list[int]:
        """Returns this rank's row numbers, in the order in which they went through."""
        data = parallel_state.get_data_parallel_group()
        lengths = [row_length(row) for row in rows]
        batches = balance(lengths, self.settings.micro_batch_tokens, data.size())[data.rank()]

        def to_head(
            hidden_states: Tensor, output_layer: Any, output_weight: Any, context: Pack, **_: Any
        ) -> Tensor:
            if self.group.size() > 1:  # its backward also sums the vocabulary slices' gradients, exactly once
                hidden_states = tensor_parallel.gather_from_sequence_parallel_region(
                    hidden_states, group=self.group
                )
            weight = output_layer.weight if output_weight is None else output_weight
            return finish(hidden_states[context.positions, 0], weight, context)

        def forward(remaining: Iterator[list[int]], model: Any) -> tuple[Tensor, Callable]:
            batch = pack([rows[number] for number in next(remaining)], self._multiple, self.world.device)
            hooks = {"output_processor": to_head, "output_processor_context": batch}
            output = model(batch.ids, None, None, packed_seq_params=batch.boundaries, **hooks)
            return output, lambda loss: (
                loss.clone(),
                torch.zeros((), dtype=torch.int, device=loss.device),
                {},
            )

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batches),
            model=[self.model],
            num_microbatches=len(batches),
            seq_length=1,  # unused: the stages tell each other their shapes
            micro_batch_size=1,
            forward_only=forward_only,
        )
        return [number for batch in batches for number in batch]
