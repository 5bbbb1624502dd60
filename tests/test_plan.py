import json
import re

import pytest
from test_trainer import make_trainer, on_ranks
from tiny import tiny_model
from transformers import AutoConfig

from pppo_megatron import cli
from pppo_megatron.cluster.plan.memory import Footprint
from pppo_megatron.cluster.plan.plan import plan_text
from pppo_megatron.cluster.plan.shapes import QWEN3, Shape, model_config
from pppo_megatron.cluster.plan.timing import step_seconds
from pppo_megatron.config import RECIPES, load_config
from pppo_megatron.errors import InputError
from pppo_megatron.model import source


def footprint(recipe, *overrides):
    config = load_config(recipe, overrides)
    return Footprint(config, Shape.of(model_config(config)))


@pytest.mark.parametrize("recipe", sorted(str(p.relative_to(RECIPES))[:-5] for p in RECIPES.rglob("*.yaml")))
def test_every_shipped_recipe_passes(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if not recipe.startswith("smollm2"):
        monkeypatch.setattr(source, "snapshot_download", lambda *_, **__: pytest.fail("it asked the Hub"))
    assert cli.main(["plan", recipe]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("Estimates", "GiB a GPU", "KV capacity", "Step time", "GPU-hours"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", QWEN3)
def test_the_table_holds_the_published_shapes(shared_data, path):
    values = json.loads((shared_data / "qwen3_configs.json").read_text())["models"][path.partition("-")[2]]
    real = AutoConfig.for_model(**{"model_type": "qwen3", "max_position_embeddings": 40960} | values)
    ours = vars(model_config(load_config("qwen3-4b", [f"model.path={path}"])))
    assert ours == {name: getattr(real, name) for name in ours}


@pytest.mark.parametrize(
    ("recipe", "overrides", "cause"),
    [
        ("qwen3-4b", "parallel.tensor=3", "does not divide"),
        ("qwen3-4b", "parallel.data=12", "whole nodes"),
        ("qwen3-4b", "parallel.expert=2", "experts"),
        ("qwen3-4b", "parallel.data=1 model.recompute=false", "training needs"),
        ("qwen3-4b", "model.micro_batch_tokens=200000 model.recompute=false", "training needs"),
        ("qwen3-14b", "rollout.sglang.tensor_parallel=5", "heads"),
        ("qwen3-4b", "rollout.sglang.placement=disaggregated", "do not fit on a node"),
        ("qwen3-32b", "parallel.tensor=1 parallel.data=1", "training needs"),
        ("qwen3-32b", "rollout.engine=embedded", "weight sync needs"),
        ("qwen3-235b-a22b", "rollout.sglang.tensor_parallel=4", "weight sync needs"),
        ("qwen3-0.6b", "model.path=Qwen/Qwen3-235B-A22B", "training needs"),
    ],
)
def test_a_refusal_names_a_layout_that_passes(recipe, overrides, cause, capsys):
    assert cli.main(["plan", recipe, *overrides.split()]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert (
        cli.main(
            ["plan", recipe, *overrides.split(), *re.search(r"GPU\(s\): (parallel.*)", message)[1].split()]
        )
        == 0
    )


def test_what_no_layout_mends_is_said():
    with pytest.raises(InputError, match="No layout"):
        plan_text(load_config("qwen3-4b", ["model.micro_batch_tokens=100000000"]))
    with pytest.raises(InputError, match="positions"):
        plan_text(load_config("qwen3-4b", ["rollout.max_response_tokens=50000"]))


def test_figures_that_can_be_worked_out_by_hand():
    plan = footprint("qwen3-4b")
    assert (plan.shape.total, plan.kv_token, plan.engines, plan.gpus) == (4_022_468_096, 147_456, 8, 8)
    assert footprint("qwen3-30b-a3b").shape.active == pytest.approx(3.04e9, rel=0.01)
    apart = footprint("qwen3-4b", "rollout.sglang.placement=disaggregated", "rollout.sglang.nodes=2")
    assert (apart.engines, apart.gpus) == (16, 24)
    # With enough questions the KV pool, not the longest output, sets the number of batches.
    once, twice = (footprint("qwen3-4b", f"rollout.questions_per_step={n}") for n in (64, 128))
    assert step_seconds(twice, 0.15)["sampling"] == pytest.approx(2 * step_seconds(once, 0.15)["sampling"])
    plain = footprint(
        "qwen3-4b", "algorithm.outputs=64", "algorithm.continuations=0", "algorithm.prefix.start=1"
    )
    plain.check()
    assert step_seconds(plain, 1)["training"] > 40 * step_seconds(plan, 0.15)["training"]


def check_state_sizes(world, layout, folder):
    hf = tiny_model("qwen3_moe", tied=False)
    hf.config.save_pretrained(folder)
    trainer = make_trainer(world, hf, dtype="bfloat16")
    parts = footprint("qwen3-0.6b", f"model.path={folder}").trainer()
    for offload, size in (
        (trainer.offload(), parts["weights"] + parts["optimizer"]),
        (trainer._gradients, parts["gradients"]),
    ):
        assert sum(nbytes for _, nbytes in offload._sizes) == pytest.approx(size, rel=0.01)


@pytest.mark.megatron
def test_the_estimated_state_is_what_the_trainer_holds(tmp_path):
    on_ranks({}, check_state_sizes, tmp_path)
