"""What a GPU run needs from torch, NCCL and Transformer Engine before its first kernel, as far as a CPU shows it."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing import reductions

from pppo_megatron.errors import RunError
from pppo_megatron.model import offload
from pppo_megatron.rollout.sglang import routes
from pppo_megatron.world import joined_world, started_as_rank

NCCL_AT_START = """
import os, torch, torch.distributed as dist
import pppo_megatron.loop, pppo_megatron.rollout.sglang.engine
from pppo_megatron.world import joined_world

def report(backend, *_, device_id=None, **__):
    dist.Backend._ensure_backend_registered(backend)
    print(dist.Backend._plugins[backend.upper()].creator_fn.__name__, device_id, os.environ["NCCL_CUMEM_ENABLE"])
    raise SystemExit

torch.cuda.is_available = lambda: True
torch.cuda.set_device = lambda _: None
dist.init_process_group = report
with joined_world():
    pass
"""


def python(*arguments, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("NCCL", "CUDNN"))}
    return subprocess.run([sys.executable, *arguments], env=env | variables, capture_output=True, text=True)


def with_transformer_engine(folder, source):
    """Variables under which importing `transformer_engine` runs `source`."""
    (folder / "transformer_engine").mkdir()
    (folder / "transformer_engine" / "__init__.py").write_text(source)
    (folder / "transformer_engine" / "pytorch.py").touch()
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])])}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(dist, "ProcessGroupNCCL2"), reason="this torch has one NCCL back end")
def test_the_first_group_is_made_as_sglangs_servers_make_theirs():
    done = python("-c", NCCL_AT_START)
    assert done.stdout.split() == ["_create_nccl_process_group", "None", "0"], done.stderr


def test_a_broadcast_that_would_hang_is_refused():
    with joined_world():
        routes.refuse_bound_default_group()
        dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
        with pytest.raises(RunError, match="TORCH_DIST_USE_NCCL2=0"):
            routes.refuse_bound_default_group()
        dist.group.WORLD.bound_device_id = None


def test_a_handle_replaces_the_right_argument():
    on_gpu = list(inspect.signature(reductions.rebuild_cuda_tensor).parameters)
    on_cpu = list(inspect.signature(reductions.rebuild_tensor).parameters)
    assert on_gpu[routes.DEVICE_ARGUMENT] == "storage_device"
    assert on_cpu[routes.STORAGE_ARGUMENT] == "storage"


@pytest.mark.parametrize(
    ("variables", "is_rank"),
    [
        ({}, False),
        ({"RANK": "0", "LOCAL_RANK": "0"}, False),  # Pyxis
        ({"RANK": "0", "WORLD_SIZE": "1"}, False),  # with enroot's PyTorch hook
        ({"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}, True),
        ({"RANK": "0", "WORLD_SIZE": "2"}, True),
    ],
)
def test_a_lone_task_in_a_container_is_not_a_rank(monkeypatch, variables, is_rank):
    monkeypatch.setattr(os, "environ", variables)
    assert started_as_rank() == is_rank


@pytest.mark.slow
def test_a_transformer_engine_that_cannot_load_stops_nothing(small_run, tmp_path):
    broken = with_transformer_engine(tmp_path, "raise OSError('undefined symbol: cublasLtSomething')")
    done = python("-m", "pppo_megatron", "train", *small_run, "steps=1", "validation.size=0", **broken)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("cannot be loaded (OSError: undefined symbol: cublasLtSomething)") == 1
    assert "leaked" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "is loaded from both", "cannot be loaded"])
def test_the_containers_build_checks_the_libraries(tmp_path, fault):
    """The stand-in looks for cuDNN as Transformer Engine does: under CUDNN_HOME, and otherwise the system's."""
    torchs = Path(torch.__file__).parents[1] / "nvidia/cudnn/lib/libcudnn.so.9"
    if not torchs.exists():
        pytest.skip("this torch brings no cuDNN")
    system = tmp_path / "system"
    (system / "lib").mkdir(parents=True)
    shutil.copy(torchs, system / "lib")
    source = f"import ctypes, os\nctypes.CDLL(os.getenv('CUDNN_HOME', '{system}') + '/lib/libcudnn.so.9')"
    variables = with_transformer_engine(tmp_path, source)
    if fault:
        variables["CUDNN_HOME"] = str(system if "both" in fault else tmp_path)
    done = python("-m", "pppo_megatron.cluster.doctor.libraries", **variables)
    assert done.returncode == bool(fault), done.stderr
    assert (fault or f"cudnn {torchs.resolve().parent}\n") in done.stdout + done.stderr


@given(st.lists(st.integers(1, 40), max_size=6), st.sampled_from([8, 64, 1024]))
def test_an_offload_restores_views_and_fills_its_blocks(lengths, block):
    wholes = [torch.arange(n).to([torch.bfloat16, torch.float32][n % 2]) + n for n in lengths]
    views = [whole[1:] for whole in wholes]
    expected = [whole.clone() for whole in wholes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offload, "BLOCK_BYTES", block)
        moved = offload.Offload(views + views)
    blocks = [storage.nbytes() for storage in dict.fromkeys(t.untyped_storage() for _, t in moved._copies)]
    assert sum(blocks) == sum(whole.nbytes for whole in expected) and set(blocks[:-1]) <= {block}
    assert not any(whole.untyped_storage().nbytes() for whole in wholes)
    moved.restore()
    assert all(map(torch.equal, wholes, expected))
