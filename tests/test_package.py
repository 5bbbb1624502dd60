"""The package as a whole: which way its imports point, and what importing and installing it do."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from pppo_megatron.config import RECIPES

ROOT = Path(__file__).parents[1]
# Each may import only those before it.
LAYERS = """errors heap user_code section parsing console forkserver isolation world interrupts data rewards types
    arrays methods kernels model toy rollout settings config ranks training evaluation report inputs start policy run
    measuring loop api cluster cli __main__""".split()  # noqa: SIM905
DECLARATIONS = ("training.settings", "evaluation.settings", "evaluation.benchmarks")  # which `config` gathers
ENTRY_POINTS = (
    "cluster/launch/task.py",
    "cluster/launch/nemo.py",
)  # which call the command line, as `__main__` does


def test_imports_point_one_way():
    package, upward = ROOT / "pppo_megatron", []
    for path in set(package.rglob("*.py")) - {package / name for name in ("__init__.py", *ENTRY_POINTS)}:
        layer = LAYERS.index(path.relative_to(package).with_suffix("").parts[0])
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pppo_megatron"):
                name = f"{node.module}.{node.names[0].name}".removeprefix("pppo_megatron.")
                if LAYERS.index(name.partition(".")[0]) > layer and not name.startswith(DECLARATIONS):
                    upward.append((str(path), name))
    assert not upward


UNCHANGED = """
import importlib, pkgutil, torch, megatron.core, megatron.core.models.gpt, megatron.core.optimizer, pppo_megatron
from transformers import AutoModelForCausalLM, AttentionInterface
def state():
    owners = torch, torch.cuda, torch.Tensor, torch.nn.functional, torch.distributed
    names = {(owner, name): value for owner in owners for name, value in vars(owner).items() if callable(value)}
    modes = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()
    return names, modes, torch._C._len_torch_function_stack(), torch.get_rng_state().tolist()
before = state()
for module in pkgutil.walk_packages(pppo_megatron.__path__, "pppo_megatron."):
    if not module.name.endswith(("sglang.backend", "sglang.drafting", "sglang.serve")):  # for SGLang's Python
        importlib.import_module(module.name)
assert state() == before
"""


@pytest.mark.slow
def test_importing_changes_nothing_in_torch():
    subprocess.run([sys.executable, "-c", UNCHANGED], check=True)


@pytest.mark.slow
def test_a_wheel_holds_the_recipes_and_runs_outside_the_checkout(tmp_path):
    source, uv = tmp_path / "source", os.environ.get("UV") or ROOT / ".venv-uv/bin/uv"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    subprocess.run([uv, "build", "--quiet", "--wheel", f"--python={sys.executable}", source], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    installed = tmp_path / "site/pppo_megatron"
    assert sorted(os.listdir(installed / "recipes")) == sorted(os.listdir(RECIPES))
    assert (installed / "cluster/launch/chain.sh").exists()
    command = [sys.executable, "-m", "pppo_megatron", "plan", "qwen3-4b"]
    assert "GPU-hours" in subprocess.check_output(command, cwd=tmp_path / "site", text=True)


def test_a_terminal_without_unicode_still_gets_its_text(tmp_path):
    (tmp_path / "set.csv").write_text("question,answer\nWhat is η?,1\n", encoding="utf-8")
    command = [sys.executable, "-m", "pppo_megatron", "data", tmp_path / "set.csv"]
    assert rb"What is \u03b7?" in subprocess.check_output(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
