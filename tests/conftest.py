import hashlib
import os
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and many tests start several processes
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_configure():
    """Without a GPU our kernels run in Triton's interpreter. Megatron's are left as a user would have them."""
    import torch

    if not torch.cuda.is_available():
        with patch.dict(os.environ, TRITON_INTERPRET="1"):
            import triton.experimental.gluon  # noqa: F401 (the interpreter would import it later, and fail)

            import pppo_megatron.kernels.layer_steps
            import pppo_megatron.kernels.logit_rows
            import pppo_megatron.kernels.shared_attention  # noqa: F401


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def shared_data():
    """Public problem sets that are kept outside the repository."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI must really run Megatron, SGLang and Slurm, so there a skip of such a test is a failure."""
    report = yield
    required = any(item.get_closest_marker(name) for name in ("megatron", "sglang", "slurm"))
    if os.environ.get("CI") and report.skipped and required:
        report.outcome, report.longrepr = "failed", f"skipped, but required in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def toy_task(request):
    """The quickstart's task and warm-started model, kept between test runs until their source changes."""
    from pppo_megatron.toy import make, task

    source = Path(make.__file__).read_bytes() + Path(task.__file__).read_bytes()
    folder = request.config.cache.mkdir(f"toy-task-{hashlib.sha256(source).hexdigest()[:12]}")
    make.make_toy_task(folder)
    return folder


@pytest.fixture
def small_run(toy_task, tmp_path):
    """The arguments of `pppo train` for a few quick steps into `tmp_path / "run"`."""
    return [
        "quickstart",
        "toy_task=null",
        f"model.path={toy_task / 'model'}",
        f"data.train={toy_task / 'problems.jsonl'}",
        f"output_dir={tmp_path / 'run'}",
        "steps=4",
        "rollout.questions_per_step=4",
        "validation.size=8",
        "validation.every=2",
        "checkpoint.every=2",
        "logging.tensorboard=false",
    ]
