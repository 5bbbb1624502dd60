"""Eq. 2 to 5 and 10 from the paper, in float64 over whole masked outputs. Shares no logic with the package."""

import math
import random
import statistics
from fractions import Fraction

import torch
from tiny import VOCAB, log_probs

from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.methods import PPPO
from pppo_megatron.rewards.verdict import Verdict
from pppo_megatron.types import Continuation, Group, Output

CAP = 30


def method(kind=PPPO, **settings):
    return kind(kind.Settings(**settings))


def graded(score):
    """The verdict of a reward function that returned `score`."""
    return Verdict(float(score), score >= 1)


def paper_loss(policy, old_policy, groups, eta, temperature, low=0.2, high=0.28):
    """Returns −J and the share of trained tokens at which the clip acts."""
    objective, clips = 0, []
    for group in groups:
        rewards = [sum(c.correct for c in o.continuations) + o.correct for o in group.outputs]
        mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
        total = 0
        for output, reward in zip(group.outputs, rewards, strict=True):
            advantage = (reward - mean) / (deviation + 1e-6)
            now = log_probs(policy, group.prompt.ids, output.ids, temperature)
            before = log_probs(old_policy, group.prompt.ids, output.ids, temperature).detach()
            for j, ratio in enumerate(now.exp() / before.exp(), start=1):
                kept = j <= math.floor(Fraction(str(eta)) * len(output.ids))
                term = min(ratio * advantage, ratio.clip(1 - low, 1 + high) * advantage)
                total = total + kept * term
                if kept and advantage:
                    clips.append(bool(term < ratio * advantage))
        objective = objective + total / sum(len(output.ids) for output in group.outputs)
    return -objective / len(groups), statistics.mean(clips or [0])


@torch.no_grad()
def random_groups(model, questions, eta, temperature, seed=0):
    """Ragged rollouts, assessed. Each question has an empty prefix, and the second has equal rewards."""
    rng, groups = random.Random(seed), []
    for question in range(questions):
        prompt, outputs = rng.choices(range(VOCAB), k=rng.randint(1, 9)), []
        for length in [1, *(rng.randint(4, 30) for _ in range(3))]:
            ids, chance = rng.choices(range(VOCAB), k=length), 1 if question == 1 else rng.random()
            outputs.append(
                Output(
                    ids,
                    math.floor(Fraction(str(eta)) * length),
                    verdict=graded(rng.random() < chance),
                    log_probs=log_probs(model, prompt, ids, temperature).tolist(),
                    continuations=[Continuation(5, verdict=graded(rng.random() < chance)) for _ in range(4)],
                )
            )
        groups.append(Group(Prompt(Problem(str(question), "?", "1"), prompt), outputs, CAP))
    return [method().assess(group) for group in groups]


def saved_names(tensors):
    """`transformers` holds a layer's experts stacked, and saves them one by one."""
    saved = {}
    for name, tensor in tensors:
        stem = name.rpartition(".")[0]
        if name.endswith("experts.gate_up_proj"):
            for e, both in enumerate(tensor):
                saved[f"{stem}.{e}.gate_proj.weight"], saved[f"{stem}.{e}.up_proj.weight"] = both.chunk(2)
        elif name.endswith("experts.down_proj"):
            saved |= {f"{stem}.{e}.down_proj.weight": down for e, down in enumerate(tensor)}
        else:
            saved[name] = tensor
    return {name: tensor.detach() for name, tensor in saved.items()}


def assert_close(got, want, tolerance=1e-4):
    """Each tensor's relative error. One that should be zero must be zero."""
    assert got.keys() == want.keys()
    for name in want:
        error = (got[name].double() - want[name]).norm()
        assert error <= tolerance * want[name].norm(), (name, float(error / want[name].norm()))
