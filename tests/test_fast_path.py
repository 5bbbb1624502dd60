"""The check of an engine's fast decoding with which a run starts."""

import pytest
from test_train import lines, results

from pppo_megatron.cli import main
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine

pytestmark = [pytest.mark.megatron, pytest.mark.slow]


def samples(run):
    return results(run)[1]["rollouts/step-000001.jsonl"]


def test_a_fault_in_the_fast_path_is_caught_and_the_run_goes_on_with_stock_decoding(
    small_run, tmp_path, capsys, monkeypatch
):
    real_decode = EmbeddedEngine._decode

    def train(name, *changes):
        capsys.readouterr()
        assert (
            main(
                [
                    "train",
                    *small_run,
                    "steps=1",
                    "validation.size=0",
                    f"output_dir={tmp_path / name}",
                    *changes,
                ]
            )
            == 0
        )
        return capsys.readouterr().err, lines(tmp_path / name / "metrics.jsonl")[-1]["tokens_per_pass"]

    def damaged_kv_of_continuations(engine, step, rows, inputs):
        if engine.drafts and all(row.request.parent for row in rows):
            engine.pool.kv.mul_(1.05)
        return real_decode(engine, step, rows, inputs)

    def crashing(engine, *arguments):
        if engine.drafts:
            raise RuntimeError("a kernel did not compile")
        return real_decode(engine, *arguments)

    errors, tokens_per_pass = train("stock")
    assert "decoding with" not in errors and tokens_per_pass == 1
    errors, tokens_per_pass = train("drafts", "rollout.drafts=3")
    assert "decoding with drafts agrees with the trainer" in errors and tokens_per_pass > 1.5
    assert samples(tmp_path / "drafts") == samples(tmp_path / "stock")
    for fault, message in (
        (damaged_kv_of_continuations, "continuations' log-probs"),
        (crashing, "did not compile"),
    ):
        monkeypatch.setattr(EmbeddedEngine, "_decode", fault)
        errors, tokens_per_pass = train(fault.__name__, "rollout.drafts=3")
        assert message in errors and "Using stock decoding" in errors and tokens_per_pass == 1
        assert samples(tmp_path / fault.__name__) == samples(tmp_path / "stock")
