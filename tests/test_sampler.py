import gc
from concurrent.futures import Future
from dataclasses import replace

import pytest
from reference import graded
from test_embedded_engine import PAGE_GIB, make_engine
from tiny import END, tiny_model

from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.errors import RunError
from pppo_megatron.methods.budget import continuation_counts
from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.rollout.engine import Sampling
from pppo_megatron.rollout.sampler import Plan, Sampler

PROMPTS = [Prompt(Problem(str(i), "?", "1"), ids) for i, ids in enumerate([[5, 6], [7, 8, 9], [5, 6]])]


class Recorder:
    """Calls a response right if it has an even number of tokens, and keeps what it was shown."""

    needs_gold, reads_unfinished = True, False

    def __init__(self):
        self.texts = []

    def submit(self, problem, text, truncated):
        self.texts.append((problem.id, text))
        future = Future()
        future.set_result(graded(not truncated and len(text.split()) % 2 == 0))
        return future


def sample(grader, prompts=PROMPTS, seed=0, kv_gib=None, eta=0.35, **changes):
    engine = make_engine(tiny_model(), end_ids=(END, 2, 3), kv_gib=kv_gib)
    sampler = Sampler(engine, grader, lambda ids: "".join(f"{i} " for i in ids), engine.world)
    plan = replace(Plan(8, 30, Sampling(), 8, lambda ids, _: prefix_length(eta, len(ids))), **changes)
    groups = sampler.sample(prompts, plan, seed)
    assert engine.pool.free == engine.pool.size
    return groups


def test_prefix_and_continuation_are_graded_as_one_text_within_the_cap():
    grader = Recorder()
    groups = sample(grader)
    assert [group.prompt for group in groups] == PROMPTS
    responses = [r for group in groups for o in group.outputs for r in (o, *o.continuations)]
    assert len(responses) == 3 * 72 and len(grader.texts) == sum(not r.truncated for r in responses)
    for group in groups:
        assert len(group.outputs) == 8
        for output in group.outputs:
            assert output.prefix_length == len(output.ids) * 35 // 100 and len(output.continuations) == 8
            assert output.correct == (not output.truncated and len(output.ids) % 2 == 1)
            for c in output.continuations:
                whole = output.prefix_length + c.length
                assert whole == 30 if c.truncated else whole <= 30
                assert c.correct == (not c.truncated and whole % 2 == 1)
            prefix = "".join(f"{i} " for i in output.ids[: output.prefix_length])
            shown = [
                text for id, text in grader.texts if id == group.prompt.problem.id and text.startswith(prefix)
            ]
            assert len(shown) >= sum(not c.truncated for c in output.continuations)
    outputs = [output for group in groups for output in group.outputs]
    assert any(o.prefix_length == 0 for o in outputs) and any(o.truncated for o in outputs)


def test_streams_are_seeded_and_independent():
    grader = Recorder()
    groups = sample(grader, eta=0.01)  # every prefix is empty, so a shared stream would give equal texts
    long = [text for _, text in grader.texts if len(text.split()) > 6]
    assert len(long) > 50 and len(set(long)) == len(long)
    assert sample(Recorder(), eta=0.01) == groups != sample(Recorder(), seed=1, eta=0.01)


@pytest.mark.parametrize(("continuations", "eta"), [(0, 0.35), (4, 1.0)])
def test_nothing_more_is_decoded_with_no_continuations_or_nothing_to_continue(continuations, eta):
    grader = Recorder()
    outputs = [o for group in sample(grader, continuations=continuations, eta=eta) for o in group.outputs]
    for output in outputs:
        assert [(c.length, c.correct) for c in output.continuations] == [(0, output.correct)] * continuations
    assert len(grader.texts) == sum(not output.truncated for output in outputs)


@pytest.mark.parametrize("pages", [9, 20, 2000])
def test_a_budget_takes_the_first_of_the_papers_continuations_however_small_the_pool(pages):
    """The small pools cannot hold the parents until the last output has ended."""
    sizes = {"outputs": 4, "continuations": 4, "max_tokens": 20}

    def allot(groups):
        return continuation_counts([group.outputs for group in groups], 4, 0.6)

    paper, fast = (
        sample(Recorder(), **sizes),
        sample(Recorder(), kv_gib=pages * PAGE_GIB, allot=allot, **sizes),
    )
    counts = allot(paper)
    assert len(set(counts)) > 1
    for whole, group, count in zip(paper, fast, counts, strict=True):
        assert group.outputs == [replace(o, continuations=o.continuations[:count]) for o in whole.outputs]


def test_thinking_that_the_prompt_opened_is_shown_to_the_grader():
    grader = Recorder()
    sample(grader, [Prompt(PROMPTS[0].problem, [5], opens_thinking=True)], continuations=0)
    assert {text[:7] for _, text in grader.texts if text} == {"<think>"}


def test_a_failed_grade_is_never_a_reward_of_zero():
    class Failing(Recorder):
        def submit(self, *_):
            future = Future()
            future.set_exception(RunError("lost"))
            return future

    with pytest.raises(RunError, match="lost"):
        sample(Failing())


def test_a_fixed_opening_is_graded_and_counts_towards_the_cap():
    grader = Recorder()
    (group,) = sample(grader, [Prompt(PROMPTS[0].problem, [5], opening=[9] * 26)], outputs=16)
    assert all(text.startswith("9 " * 26) for _, text in grader.texts if text) and any(
        t for _, t in grader.texts
    )
    assert max(len(output.ids) for output in group.outputs) == 4
    assert max(o.prefix_length + c.length for o in group.outputs for c in o.continuations) == 4


def test_a_cut_off_response_never_outscores_a_wrong_one():
    class Punishing(Recorder):
        def submit(self, *_):
            future = Future()
            future.set_result(graded(-1))
            return future

    responses = [r for o in sample(Punishing())[0].outputs for r in (o, *o.continuations)]
    assert any(response.truncated for response in responses)
    assert {response.score for response in responses} == {-1}


def test_the_grader_reads_up_to_the_end_of_the_first_stop_string():
    sampler = Sampler(None, None, lambda ids: "".join(map(chr, ids)), None, stop=("</a>", "Q:"))
    for response, text in (("<a>1</a> Q:", "<a>1</a>"), ("it is 1$", "it is 1")):  # "$" for the end token
        assert sampler.text(PROMPTS[0], list(map(ord, response)), truncated=False) == text


@pytest.mark.parametrize("length", [-1, 31, 1.5])
def test_a_cut_outside_the_output_stops_the_run(length):
    with pytest.raises(RunError, match="cut gave"):
        sample(Recorder(), cut=lambda *_: length)


def test_no_full_garbage_collection_walks_the_tokens_during_sampling():
    """The grader keeps enough new objects to set one off, as a large step's samples do."""
    full_collections = []
    kept = []

    class Hoarder(Recorder):
        def submit(self, *arguments):
            if not kept:
                full_collections.append(gc.get_stats()[2]["collections"])
                kept.extend([] for _ in range(len(gc.get_objects()) + 200_000))
                full_collections.append(gc.get_stats()[2]["collections"])
            return super().submit(*arguments)

    thresholds = gc.get_threshold()
    sample(Hoarder(), continuations=0)
    before, after = full_collections
    assert after == before
    assert gc.get_threshold() == thresholds
