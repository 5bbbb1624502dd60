import json
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from test_trainer import make_trainer, on_ranks
from tiny import tiny_model
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

from pppo_megatron import cli
from pppo_megatron.cluster.plan.host import disk, host_memory
from pppo_megatron.cluster.plan.memory import GIB, Footprint
from pppo_megatron.cluster.plan.plan import plan_text
from pppo_megatron.cluster.plan.shapes import QWEN3, Shape, model_config
from pppo_megatron.cluster.plan.timing import step_seconds
from pppo_megatron.config import RECIPES, load_config
from pppo_megatron.errors import InputError
from pppo_megatron.model import source
from pppo_megatron.toy.make import toy_tokenizer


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
    assert all(word in text for word in ("GiB a GPU", "KV capacity", "Host memory", "Disk", "GPU-hours"))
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


def test_whatever_trains_whole_outputs_is_sized_for_them():
    whole = footprint("qwen3-4b", "algorithm.prefix.start=1").peaks()["training"]
    assert footprint("qwen3-4b").peaks()["training"] < whole
    assert footprint("qwen3-4b", "algorithm.suffix_weight=0.1").peaks()["training"] == whole
    for setting in ("algorithm.kl=0.01", "algorithm.name=grpo"):
        plan = footprint("qwen3-4b", setting)
        assert plan.peaks()["training"] == pytest.approx(whole + 2 * plan.shape.total)
        assert plan.lasting_state == pytest.approx((2 + 2 + 12 / 8) * plan.shape.total)


def test_the_engines_memory_follows_its_settings():
    plan = footprint("qwen3-4b")
    weights = 2 * plan.shape.total
    assert plan.kv_bytes == pytest.approx(0.81 * 79 * GIB - weights)
    assert plan.peaks()["sampling"] == pytest.approx((0.81 * 79 + 6 * 230 / 1024 + 6) * GIB)
    for flags in ('["--mem-fraction-static", "0.7"]', '["--log-level=info", "--mem-fraction-static=0.7"]'):
        smaller = footprint("qwen3-4b", f"rollout.sglang.flags={flags}")
        assert smaller.kv_bytes == pytest.approx(0.7 * 79 * GIB - weights)
    assert footprint("qwen3-4b", "rollout.kv_dtype=fp8").kv_token == plan.kv_token / 2


@pytest.mark.megatron
@pytest.mark.parametrize(
    "layout", [(1, 1, 8, 1), (2, 1, 1, 1), (1, 2, 1, 1), (1, 1, 2, 2), (4, 4, 4, 16), (2, 2, 4, 2)], ids=str
)
def test_the_count_of_nccl_groups_is_megatrons(layout):
    tensor, pipeline, data, expert = layout
    parallel_state.destroy_model_parallel()
    dist.init_process_group("fake", rank=0, world_size=tensor * pipeline * data, store=FakeStore())
    try:
        parallel_state.initialize_model_parallel(
            tensor,
            pipeline,
            expert_model_parallel_size=expert,
            expert_tensor_parallel_size=1,
            create_gloo_process_groups=False,
        )
        sizes = [
            group.size() for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD
        ]
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    axes = ("tensor", "pipeline", "data", "expert")
    plan = footprint("qwen3-30b-a3b", *(f"parallel.{axis}={n}" for axis, n in zip(axes, layout, strict=True)))
    assert plan.nccl_groups == sum(size > 1 for size in sizes)


def peak_memory(command):
    """The most anonymous memory that a command's processes hold together, with shared pages counted once."""
    process, peak = psutil.Popen(command), 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            text = "".join(
                Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in [process, *process.children(True)]
            )
            peak = max(peak, 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text))))
        time.sleep(0.05)
    assert process.returncode == 0
    return peak


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.megatron
@pytest.mark.skipif(torch.cuda.is_available(), reason="it measures a run on the CPU")
def test_host_memory_and_disk_against_a_real_run(tmp_path):
    """With 32 million parameters, most of the memory is the model's and not the libraries'."""
    widths = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 10}
    tiny_model(initializer_range=0.02, **widths).save_pretrained(tmp_path / "model")
    toy_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "problems.jsonl").write_text('{"question": "1 + 1 ?", "answer": "2"}\n')
    settings = [
        "toy_task=null",
        f"model.path={tmp_path / 'model'}",
        f"data.train={tmp_path / 'problems.jsonl'}",
        f"output_dir={tmp_path / 'run'}",
        "algorithm.name=intuitor",
        "algorithm.outputs=2",
        "steps=1",
        "rollout.questions_per_step=1",
        "rollout.max_response_tokens=8",
        "data.max_prompt_tokens=16",
        "model.micro_batch_tokens=32",
        "validation.size=0",
        "logging.tensorboard=false",
    ]
    peak = peak_memory([sys.executable, "-m", "pppo_megatron", "train", "quickstart", *settings])
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["grad_norm"] > 0
    plan = footprint("quickstart", *settings)
    assert max(host_memory(plan, gpus=False).values()) == pytest.approx(peak, rel=0.1)
    assert disk(plan)["checkpoints"] == pytest.approx(bytes_in(tmp_path / "run/checkpoints"), rel=0.01)
    assert disk(plan)["models"] == pytest.approx(bytes_in(tmp_path / "run/hf"), rel=0.01)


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
