"""Conversion, and checkpoints that pass between layouts."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from megatron.core import dist_checkpointing
from reference import assert_close, method, random_groups, saved_names
from safetensors.torch import load_file
from test_trainer import ETA, TEMPERATURE, make_trainer, on_ranks, weights
from tiny import tiny_model
from transformers import AutoModelForCausalLM

from pppo_megatron import cli
from pppo_megatron.model import fingerprint
from pppo_megatron.model.build import build_model, start_parallel
from pppo_megatron.model.cpu import megatron_device
from pppo_megatron.model.loading import load_model
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.model.shards import export_weights
from pppo_megatron.model.source import model_folder
from pppo_megatron.training import convert
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.training.step import learn

pytestmark = pytest.mark.megatron
ADAM = OptimizerSettings(lr=0.01, eps=1e-3)


def pppo_convert(*arguments):
    return cli.main(["convert", *map(str, arguments)])


def tensors(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def assert_round_trip(source, tmp_path):
    assert (
        pppo_convert(source, tmp_path / "mcore") == pppo_convert(tmp_path / "mcore", tmp_path / "back") == 0
    )
    torch.testing.assert_close(tensors(tmp_path / "back"), tensors(source), rtol=0, atol=0)  # the types too
    for path in source.glob("*.json"):
        assert (tmp_path / "back" / path.name).read_bytes() == path.read_bytes()
    assert not list(tmp_path.glob(".*")) and not (tmp_path / "back" / "pppo.json").exists()


@pytest.fixture
def converted(tmp_path):
    tiny_model().save_pretrained(tmp_path / "hf")
    assert pppo_convert(tmp_path / "hf", tmp_path / "mcore") == 0
    return tmp_path / "mcore"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("kind", "tied"), [("qwen3", True), ("qwen2", False), ("qwen3_moe", False)])
def test_there_and_back_is_bit_exact(tmp_path, kind, tied, dtype):
    model = tiny_model(kind, tied).to(dtype)
    model.save_pretrained(tmp_path / "hf")
    assert_round_trip(tmp_path / "hf", tmp_path)
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    torch.testing.assert_close(back.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_pretrained_model_is_bit_exact(tmp_path):
    assert_round_trip(model_folder("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path)


@pytest.mark.slow
def test_the_tools_convert_one_way_each(converted, tmp_path):
    def tool(name):
        script = Path(__file__).parents[1] / "tools" / f"convert_{name}.py"
        return subprocess.run(
            [sys.executable, script, converted, tmp_path / "out"], capture_output=True, text=True
        )

    wrong = tool("hf_to_mcore")
    assert wrong.returncode == 2 and "already a Megatron checkpoint" in wrong.stderr
    assert tool("mcore_to_hf").returncode == 0
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(tmp_path / "hf"), rtol=0, atol=0)


def load_and_train(world, layout, kind, folder):
    """Ours and Megatron's own loader read the converted model. Then two steps, with a checkpoint between."""
    hf, parallel, settings = (
        tiny_model(kind),
        ParallelSettings(**layout),
        ModelSettings(path="-", dtype="float32"),
    )
    start_parallel(parallel)
    ours, theirs = (
        load_model(folder / "mcore", hf.config, settings, parallel),
        build_model(hf.config, settings, parallel),
    )
    with megatron_device():
        wanted = {
            name: value for name, value in theirs.sharded_state_dict().items() if "_extra_state" not in name
        }
        theirs.load_state_dict(dist_checkpointing.load(wanted, str(folder / "mcore")), strict=False)
    for gpt in (ours, theirs):
        loaded = {name: tensor.cpu() for name, tensor in export_weights(gpt, hf.config, world)}
        assert_close(loaded, saved_names(hf.named_parameters()), 0)

    trainer, groups = make_trainer(world, hf, layout, ADAM), random_groups(hf, 3, ETA, TEMPERATURE)
    learn(trainer, groups, method())
    world.lead(lambda: (folder / "step").mkdir())
    trainer.save(folder / "step")
    saved = weights(trainer)
    learn(trainer, groups, method())
    later = weights(trainer)
    world.lead(lambda: torch.save([saved, later], folder / "weights"))


def resume(world, layout, kind, folder):
    hf, (saved, later) = tiny_model(kind), torch.load(folder / "weights")
    trainer = make_trainer(world, tiny_model(kind, seed=1), layout, ADAM)
    trainer.load(folder / "step")
    learn(trainer, random_groups(hf, 3, ETA, TEMPERATURE), method())
    steps = [{name: after[name] - saved[name] for name in saved} for after in (weights(trainer), later)]
    assert_close(*steps, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "other"),
    [
        ("qwen3", {"tensor": 2, "pipeline": 2}, {"data": 2}),
        ("qwen3_moe", {"tensor": 2, "data": 2, "expert": 2}, {}),
        ("qwen3_moe", {"data": 2}, {"tensor": 2}),
        ("qwen2", {"tensor": 2}, {}),
    ],
    ids=str,
)
def test_checkpoints_do_not_depend_on_the_layout(tmp_path, monkeypatch, kind, layout, other):
    hf = tiny_model(kind)
    hf.save_pretrained(tmp_path / "hf")
    assert pppo_convert(tmp_path / "hf", tmp_path / "mcore") == 0
    on_ranks(layout, load_and_train, kind, tmp_path)
    on_ranks(other, resume, kind, tmp_path)
    hf.config.save_pretrained(tmp_path / "step")
    assert pppo_convert(tmp_path / "step", tmp_path / "trained") == 0
    assert_close(tensors(tmp_path / "trained"), torch.load(tmp_path / "weights")[0], 0)
    monkeypatch.setattr(fingerprint, "SAMPLED_VALUES", 10_000)
    step, trained, start = (
        fingerprint.weights_fingerprint(tmp_path / name, hf.config) for name in ("step", "trained", "hf")
    )
    assert step == trained != start


def test_nothing_is_overwritten_or_left_half_done(converted, tmp_path, monkeypatch, capsys):
    target = tmp_path / "target"
    for taken in (converted, tmp_path / "hf", converted / "config.json"):
        assert pppo_convert(converted, taken) == 2
        assert "not an empty folder" in capsys.readouterr().err

    def full_disk(folder, _):
        (folder / "half").touch()
        raise OSError("No space left on device")

    target.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(convert, "write_weights", full_disk)
        assert pppo_convert(converted, target) == 1
        assert not list(target.iterdir()) and not list(tmp_path.glob(".*draft"))
        patch.setattr(convert, "write_weights", lambda *_: (target / "notes").write_text("mine"))
        assert pppo_convert(converted, target) == 2
    (target / "notes").unlink()
    assert pppo_convert(converted, target) == 0


def test_bad_sources_are_refused(converted, tmp_path, capsys):
    def refusal(source):
        assert pppo_convert(source, tmp_path / "out") == 2 and not (tmp_path / "out").exists()
        return capsys.readouterr().err

    (tmp_path / "run/checkpoints/step-000010").mkdir(parents=True)
    assert "step-000010" in refusal(tmp_path / "run")
    assert "not a folder" in refusal(tmp_path / "absent")
    os.truncate(converted / "__0_0.distcp", 50_000)
    assert "damaged" in refusal(converted)
    (converted / "pppo.json").unlink()
    assert "cannot read model.layers" in refusal(converted)
    config = converted / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 32}))
    assert "config.json makes it (3, 64, 48)" in refusal(converted)


class Marker:
    """Unpickling it without restriction makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def load_with_a_pickle(world, layout, folder):
    trainer = make_trainer(world, tiny_model())
    trainer._updates = Marker(folder / "ran")
    (folder / "step").mkdir()
    trainer.save(folder / "step")
    with pytest.raises(BaseException, match="Weights only load failed"):
        trainer.load(folder / "step")
    (folder / "step/.metadata").write_bytes(pickle.dumps(Marker(folder / "ran")))
    with pytest.raises(BaseException, match=r"Refusing to unpickle|metadata is None"):
        trainer.load(folder / "step")


def test_a_checkpoint_cannot_run_code(converted, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # as some containers set it
    (converted / "pppo.json").unlink()
    (converted / ".metadata").write_bytes(pickle.dumps(Marker(tmp_path / "ran")))
    assert pppo_convert(converted, tmp_path / "out") == 2
    assert "Refusing to unpickle" in capsys.readouterr().err
    on_ranks({}, load_with_a_pickle, tmp_path)
    assert not (tmp_path / "ran").exists()
