"""What a launch does before it needs Slurm, and NeMo-Run's local executor."""

import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pppo_megatron.cluster.launch import task
from pppo_megatron.cluster.launch.user_files import UserFiles
from pppo_megatron.config import RECIPES, load_config

ROOT = Path(__file__).parents[2]
H100 = ROOT / "launch" / "clusters" / "h100.yaml"
FLEET = ["rollout.sglang.placement=disaggregated", "rollout.sglang.nodes=3"]


def options(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", script, re.MULTILINE))


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("qwen3-*.yaml")))
def test_every_qwen3_recipe_has_a_dry_run(pppo, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = pppo("launch", recipe, "--cluster", H100, "--dry-run")
    assert status == 0, err
    config, asked = load_config(recipe), options(out)
    gpus = config.parallel.tensor * config.parallel.pipeline * config.parallel.data
    assert int(asked["nodes"]) * int(asked["gpus-per-node"]) == gpus
    assert (asked["time"], asked["account"], asked["cpus-per-gpu"]) == ("04:00:00", "my-account", "12")
    assert "GPU-hours" in out and re.search(f"Not checked.*{config.data.train}", out)
    assert not any(tmp_path.iterdir())


def test_a_job_is_one_srun_with_nothing_of_the_user_in_it(pppo, site, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.chdir(tmp_path)
    cluster = site(
        gpus_per_node=8, image="/images/pppo.sqsh", mounts=["/lustre", "/a:/b:ro"], srun=["container-env=A,B"]
    )
    _, out, _ = pppo(
        "launch", "qwen3-4b", "parallel.data=16", *FLEET, "data.instruction=$(say it)", cluster, "--dry-run"
    )
    assert options(out).items() >= {"nodes": "5", "ntasks-per-node": "8", "gpus-per-node": "8"}.items()
    (srun,) = re.findall(r"^srun .*", out, re.MULTILINE)
    assert "--container-image /images/pppo.sqsh" in srun and re.findall(r"--wait=(\d+)", srun)[-1] == "0"
    assert " --container-writable --container-env=A,B " in srun
    mounts = re.search(r"--container-mounts (\S+)", srun)[1].split(",")
    assert {"/lustre:/lustre", "/a:/b:ro", f"{tmp_path}:{tmp_path}"} < set(mounts)
    assert any(mount.endswith("/hub") for mount in mounts)
    assert not re.search("say it|hf_secret|sleep|torchrun|hetjob", out)


def test_a_container_sees_where_links_lead(pppo, small_run, toy_task, site, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for file in (toy_task / "model").iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    status, out, err = pppo(
        "launch", *small_run, f"model.path={tmp_path}/snapshot", site(image="x"), "--dry-run"
    )
    assert status == 0 and f"{toy_task}/model:{toy_task}/model," in out, err


@pytest.mark.parametrize(
    ("cluster", "words", "complaint"),
    [
        ({"job_dir": "/my jobs"}, [], "job_dir /my jobs: NeMo-Run cannot pass ' '"),
        ({"job_dir": "/a/nemo_run/b"}, [], "cannot pass '/nemo_run'"),
        ({"account": "a$b"}, [], "account=a$b: NeMo-Run cannot pass '$'"),
        ({"mounts": ["/it's"]}, [], "mounts.0=/it's"),
        ({"image": "x.sqsh"}, ["output_dir=/a b"], "cannot mount /a b"),
        ({"time_limit": 90}, [], "time_limit=90: write a limit as"),
        ({"time_limit": "0:00:00"}, [], "time_limit=0:00:00"),
        ({"sbatch": ["export=HF_TOKEN=x"]}, [], "the launch decides this option"),
        ({"sbatch": ["--qos=high"]}, [], "no leading dashes"),
        ({"srun": ["container-image=x"]}, [], "the launch decides this option"),
        ({"srun": ["comment=$(id)"]}, [], "write an option as"),
        ({"partiton": "x"}, [], "did you mean partition?"),
        ({}, ["optimizer.lrr=1"], "did you mean optimizer.lr?"),
        ({}, ["parallel.tensor=3"], "parallel.tensor=3 does not divide"),
        ({"gpus_per_node": 2}, ["parallel.data=3"], "3 ranks, which do not divide evenly among 2 nodes"),
        (
            {"image": "x"},
            ["rollout.engine=sglang", "rollout.sglang.placement=disaggregated"],
            "do not fit on a node",
        ),
        ({}, ["rollout.max_response_tokens=510"], "more than the model's 512 positions"),
        ({}, ["data.answer_column=nothing"], "nothing"),
        ({}, ["quickstart"], "two of the runs have the output_dir"),
        ({}, ["--each=seed"], "not of the form key=a,b"),
    ],
)
def test_bad_input_is_refused_by_name(pppo, small_run, site, cluster, words, complaint):
    status, _, err = pppo("launch", *small_run, *words, site(**cluster), "--dry-run")
    assert status == 2 and complaint in err


def test_a_time_limit_shorter_than_a_step_is_refused(pppo, site):
    status, _, err = pppo("launch", "qwen3-4b", site(gpus_per_node=8, time_limit="0:00:20"), "--dry-run")
    assert status == 2 and "time_limit of 0:00:20 is shorter than one step" in err
    assert pppo("launch", "qwen3-4b", site(gpus_per_node=8, time_limit="1-0:00:00"), "--dry-run")[0] == 0


def test_a_container_sees_every_set_and_what_lies_beside_a_verifier(
    pppo, small_run, toy_task, site, tmp_path
):
    lines = (toy_task / "problems.jsonl").read_text().splitlines(keepends=True)
    for number, name in enumerate(["a/x/1.jsonl", "a/y/2.jsonl", "b/3.jsonl", "c/4.jsonl", "d/words.txt"]):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("".join(lines[number::100]))
    (tmp_path / "d/check.py").write_text("import only_in_the_image")
    settings = [
        f"data.train=[{tmp_path}/a/**/*.jsonl, {tmp_path}/b/3.jsonl]",
        f"validation.data={tmp_path}/c/4.jsonl",
    ]
    settings.append(f"grading.verifier={tmp_path}/d/check.py:check")
    status, out, err = pppo("launch", *small_run, *settings, site(image="x"), "--dry-run")
    assert status == 0 and "the contents of" not in out, err
    for name in ("a/x", "a/y", "b/3.jsonl", "c/4.jsonl", "d"):
        assert f"{tmp_path / name}:{tmp_path / name}," in out
    status, _, err = pppo("launch", *small_run, *settings, site(), "--dry-run")
    assert status == 2 and "only_in_the_image" in err


def test_what_a_users_file_imports_is_copied_and_the_rest_is_linked(tmp_path, monkeypatch):
    files = {
        "mine/check.py": "import json, helper, pppo_megatron\ndef check():\n    from rules.sums import add",
        "mine/helper.py": "import check, in_cwd",
        "mine/rules/__init__.py": "",
        "mine/rules/sums.py": "from . import digits\nfrom .signs import plus",
        "mine/rules/digits.py": "",
        "mine/rules/signs.py": "",
        "in_cwd.py": "",
    }
    left = ["mine/rules/table.csv", "mine/unused.py", "mine/.env"]
    for name, text in (files | dict.fromkeys([*left, "pppo_megatron/__init__.py"], "")).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    user_files = UserFiles()
    copy = tmp_path / "copy" / Path(user_files.add("mine/check.py:check")).parent
    user_files.write(tmp_path / "copy")
    found = {str(path.relative_to(copy)): path.is_symlink() for path in copy.rglob("*") if path.is_file()}
    assert found == {name.removeprefix("mine/"): name in left for name in [*files, *left]}


def test_a_task_undoes_what_pyxis_leaves(tmp_path, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "SLURM_NODEID": "2"}
    )
    nowhere = {"HOME": str(tmp_path / "not mounted")}
    task.prepare_environment(task.Task(arguments=[], cwd=tmp_path, environment=nowhere), tmp_path)
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} & os.environ.keys()
    for name in ("TRITON_CACHE_DIR", "SGLANG_CACHE_DIR"):
        assert Path(os.environ[name]).parent.samefile(tmp_path / "caches" / "2")


def test_the_code_that_runs_is_the_code_on_disk(small_run, tmp_path):
    from pppo_megatron.cluster.launch import kinds, submit

    submit._write(kinds.training(load_config(small_run[0], small_run[1:]), None), tmp_path, sys.executable)
    copied = tmp_path / "code" / "pppo_megatron"
    assert (copied / "loop.py").read_bytes() == (ROOT / "pppo_megatron" / "loop.py").read_bytes()
    (copied / "cluster" / "launch" / "task.py").write_text("print('an edit that git has not seen')")
    assert b"git has not seen" in subprocess.check_output(["bash", tmp_path / "task.sh"], cwd=ROOT)


@pytest.mark.slow
def test_a_local_sweep_exits_as_its_failed_run(pppo, small_run, tmp_path):
    text = "0 $$ 'it' \"${x}\" /nemo_run 010"
    sweep = "--each=rollout.max_log_prob_gap=1e-30,1"
    status, out, err = pppo(
        "launch", *small_run, "steps=1", f"data.instruction={text}", sweep, "--cluster=local"
    )
    assert status == 1 and "log-probs differ" in out and "gap-1e-30: failed" in err
    good = tmp_path / "run" / "rollout.max_log_prob_gap-1"
    assert (good / "hf").exists()
    assert yaml.safe_load((good / "config.yaml").read_text())["data"]["instruction"] == text


@pytest.mark.slow
def test_nemo_run_recipes_heed_dryrun_and_keep_the_exit_status(tmp_path):
    def call(*words):
        return subprocess.run(words, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    done = call(
        sys.executable, ROOT / "launch" / "paper.py", f"cluster={H100}", "seeds=2", "--dryrun", "--yes"
    )
    assert done.returncode == 0 and done.stdout.count("#SBATCH --nodes=1") == 6, done.stderr
    done = call(sys.executable, ROOT / "launch" / "paper.py", f"cluster={H100}", "--dryrun")  # cannot ask
    assert done.returncode == 1 and "nothing was launched" in done.stderr
    done = call(
        Path(sys.executable).with_name("nemo"), "pppo", "train", "qwen3-4b", "seed=x", "--cluster", H100
    )
    assert done.returncode == 2 and "seed=x" in done.stderr


def test_the_container_recipe_agrees_with_the_packages_in_it():
    recipe = (ROOT / "launch" / "Dockerfile").read_text()
    version = re.search(r"^FROM lmsysorg/sglang:v(\S+)", recipe, re.MULTILINE)[1]
    assert f"sglang=={version}\n" in (ROOT / "requirements" / "sglang-cpu.txt").read_text()
    assert f"MEGATRON_CORE={metadata.version('megatron-core')}\n" in recipe
    tested = re.search(
        r'WHEEL = "transformer-engine==(.*)"', (ROOT / "tests/test_transformer_engine.py").read_text()
    )
    assert f"TRANSFORMER_ENGINE={tested[1]}\n" in recipe
    assert "-m pppo_megatron.cluster.doctor.libraries" in recipe
    folders = list(map(str, ROOT.glob(".venv-sglang/lib/*/site-packages")))
    if not (sglang := next(iter(metadata.distributions(name="sglang", path=folders)), None)):
        pytest.skip("run `make sglang`")

    def needs(lines):
        found = (r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate({"extra": ""}))
        return [(canonicalize_name(r.name), r.specifier) for r in found]

    pins = {name: s.version for name, given in needs(sglang.requires) for s in given if s.operator == "=="}
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    shared = [(name, s) for name, s in needs([*ours, *metadata.requires("megatron-core")]) if name in pins]
    assert f"torch=={pins['torch']}\n" in (ROOT / "requirements" / "constraints.txt").read_text()
    assert {"torch", "transformers", "tokenizers"} <= dict(shared).keys()
    assert [name for name, specifier in shared if pins[name] not in specifier] == []
