"""The Transformer Engine path, on that library's own Python and Triton code. See te_on_cpu.py for what is real."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from reference import assert_close, method, random_groups, saved_names
from test_trainer import ETA, TEMPERATURE, make_trainer, on_ranks, weights
from tiny import YARN, tiny_model

from pppo_megatron.cluster.doctor import checks, report, trials
from pppo_megatron.config import load_config
from pppo_megatron.kernels.fused_head import FusedHead, transformer_engine_rows
from pppo_megatron.model import build
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.training.step import learn
from pppo_megatron.types import Row

pytestmark = [pytest.mark.megatron, pytest.mark.slow]
WHEEL = "transformer-engine==2.21.0"
ADAM = OptimizerSettings(lr=0.01, eps=1e-3)


@pytest.fixture(scope="session")
def wheel(request):
    """Off the path: without its compiled parts, the package would break `import megatron.core`."""
    folder = request.config.cache.mkdir(WHEEL.replace("==", "-"))
    if not (folder / "complete").exists():
        uv = os.environ.get("UV") or Path(__file__).parents[1] / ".venv-uv/bin/uv"
        options = [
            "--quiet",
            "--no-deps",
            "--only-binary=:all:",
            f"--python={sys.executable}",
            f"--target={folder}",
        ]
        subprocess.run([uv, "pip", "install", *options, WHEEL], check=True)
        (folder / "complete").touch()
    return folder


def with_transformer_engine(wheel, ranks, check, folder):
    command = [
        sys.executable,
        Path(__file__).with_name("te_on_cpu.py"),
        wheel,
        __name__,
        check.__name__,
        folder,
    ]
    env = os.environ | {"WORLD_SIZE": str(ranks), "PPPO_RENDEZVOUS": f"file://{folder}/store"}
    processes = [subprocess.Popen(command, env=env | {"RANK": str(rank)}) for rank in range(ranks)]
    try:
        assert [process.wait(600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def check_head(world):
    """Against float64, with each token's own gradient, and a vocabulary that spans several of the kernel's blocks."""
    torch.manual_seed(0)
    hidden, table, signs = torch.randn(7, 8), torch.randn(70_000, 8), torch.randn(7)
    targets = torch.tensor([0, 34_999, 35_000, 69_999, 5, 40_000, 32_768])
    exact_hidden, exact_table = hidden.double().requires_grad_(), table.double().requires_grad_()
    want = (exact_hidden @ exact_table.T / TEMPERATURE).log_softmax(1)[range(7), targets]
    (signs * want.square()).sum().backward()

    weight = table.chunk(world.size)[world.rank]
    weight.main_grad = torch.ones_like(weight)
    head = FusedHead(dist.group.WORLD, TEMPERATURE, 4, transformer_engine_rows)
    with torch.no_grad():
        gradient = head.train(
            hidden, weight, targets, lambda log_probs, chunk: (signs[chunk] * log_probs.square()).sum()
        )
    dist.all_reduce(gradient)
    exact = {"hidden": exact_hidden.grad, "weight": exact_table.grad.chunk(world.size)[world.rank]}
    assert_close({"hidden": gradient, "weight": weight.main_grad - 1}, exact)


def check_gradients(world, folder, kind, tied, layout, changes=None, **settings):
    """The doctor's comparison with `transformers`."""
    model = folder / f"{kind}-{tied}" / "model"
    world.lead(lambda: trials.write_model(model, tiny_model(kind, tied).config, **changes or {}))
    settings = ModelSettings(path="-", **settings)
    update = trials.trainer_trial(world, model, settings, ParallelSettings(**layout))
    passed, detail = world.lead(lambda: checks.compare(update, trials.reference(model), settings))
    assert passed, (kind, tied, layout, detail)


def take_a_step(world, layout, folder, kind, number):
    """From checkpoint `number` to the next. What was loaded must be exactly what was saved."""
    hf = tiny_model(kind).bfloat16().float()
    trainer = make_trainer(world, tiny_model(kind, seed=number), layout, ADAM, dtype="bfloat16")
    if number:
        trainer.load(folder / f"{kind}-{number}")
        torch.testing.assert_close(state(trainer), torch.load(folder / f"{kind}-state"), rtol=0, atol=0)
    trainer.offload().restore()
    learn(trainer, random_groups(hf, 3, ETA, TEMPERATURE), method())
    (folder / f"{kind}-{number + 1}").mkdir()
    trainer.save(folder / f"{kind}-{number + 1}")
    torch.save(state(trainer), folder / f"{kind}-state")
    assert state(trainer)["steps"] == [number + 1]


def state(trainer):
    masters = trainer._masters()
    moments = {
        name: torch.cat([adam.state[p][name] for adam, p in masters]) for name in ("exp_avg", "exp_avg_sq")
    }
    moments["master"] = torch.cat([p for _, p in masters])
    steps = {int(adam.state[p].get("step") or adam.param_groups[0]["step"]) for adam, p in masters}
    # Sorted, because the two specs hold their parameters in different orders.
    return (
        weights(trainer)
        | {name: t.cpu().sort().values for name, t in moments.items()}
        | {"steps": list(steps)}
    )


def permute_with_torch():
    """The interpreter takes minutes to permute a pack's tokens, so the real kernels get only one short row."""
    options = build._transformer_engine_options
    build._transformer_engine_options = lambda *arguments: options(*arguments) | {"moe_permute_fusion": False}


def on_one_rank(world, folder):
    folder = Path(folder)
    chosen = report.set_up(load_config("qwen3-0.6b"))
    assert chosen["layers"] == chosen["cross-entropy"] == "Transformer Engine"
    assert (chosen["Adam"], chosen["gradient fusion"]) == ("transformer_engine", "apex")
    check_head(world)
    one_layer, row = tiny_model("qwen3_moe", num_hidden_layers=1), Row([2, 3], [4, 5, 6], {"sign": 1})
    fused = make_trainer(world, one_layer, dtype="bfloat16").update([row], trials.objective)
    permute_with_torch()
    plain = make_trainer(world, one_layer, dtype="bfloat16").update([row], trials.objective)
    assert fused == pytest.approx(plain, rel=0.01)
    for kind, tied in (("qwen3", True), ("llama", False), ("qwen2", True), ("qwen3_moe", False)):
        check_gradients(world, folder, kind, tied, {}, recompute=not tied)
    check_gradients(world, folder, "qwen3_moe", True, {}, transformer_engine=False)
    check_gradients(world, folder, "qwen3", True, {}, dtype="float32")
    for kind in ("qwen3", "qwen3_moe"):
        take_a_step(world, {}, folder, kind, 1)

    hf = tiny_model("qwen3_moe")
    trainer = make_trainer(world, hf, dtype="bfloat16")
    assert {"self_attention.linear_qkv.layer_norm_weight", "mlp.experts.linear_fc1.weight3"} < {
        name for name, _ in trainer.gpt.decoder.layers[0].named_parameters()
    }
    assert_close(weights(trainer), saved_names(hf.bfloat16().named_parameters()), 0)
    assert trainer.passes.head.kernel is transformer_engine_rows

    from megatron.core.fp8_utils import get_fp8_align_size, get_fp8_recipe

    config = build.transformer_config(hf.config, ModelSettings(path="-", fp8=True), ParallelSettings())
    assert get_fp8_recipe(config).float8_current_scaling()
    assert trainer.passes._multiple % get_fp8_align_size(config.fp8_recipe) == 0


def on_two_ranks(world, folder):
    permute_with_torch()
    check_head(world)
    check_gradients(world, Path(folder), "qwen3", True, {"tensor": 2})
    check_gradients(world, Path(folder), "qwen2", False, {"tensor": 2}, {"rope_parameters": YARN})
    check_gradients(world, Path(folder), "qwen3", True, {"pipeline": 2})
    check_gradients(world, Path(folder), "qwen3_moe", False, {"tensor": 2, "expert": 2})


def test_one_rank_and_checkpoints_to_and_from_the_local_spec(wheel, tmp_path):
    for kind in ("qwen3", "qwen3_moe"):
        on_ranks({}, take_a_step, tmp_path, kind, 0)
    with_transformer_engine(wheel, 1, on_one_rank, tmp_path)
    for kind in ("qwen3", "qwen3_moe"):
        on_ranks({}, take_a_step, tmp_path, kind, 2)


def test_two_ranks(wheel, tmp_path):
    with_transformer_engine(wheel, 2, on_two_ranks, tmp_path)
