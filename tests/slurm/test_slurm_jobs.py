"""Launches on a real Slurm with three nodes. It has no accounting, so none of this leans on sacct."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

SCRIPT = Path(__file__).with_name("cluster.sh")
MISSING = [
    name for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "sshd") if not shutil.which(name)
]
pytestmark = [
    pytest.mark.slurm,
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0, reason="a private Slurm cluster needs root, for its network namespaces"
    ),
    pytest.mark.skipif(bool(MISSING), reason=f"no {', '.join(MISSING)}: run `bash .ci/packages` as root"),
]
ODD = """a b 'c' "d" $HOME $$ ${x} `id` %j/nemo_run"""
TOKEN = "hf_NotARealTokenAtAll0123456789"


def shell(*words):
    return subprocess.run(list(map(str, words)), check=True, text=True, stdout=subprocess.PIPE).stdout


def wait_until(condition, seconds=600, pause=0.3):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, shell("squeue")
        time.sleep(pause)
    return result


@pytest.fixture(scope="module")
def home():
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # short, as it holds sockets
        pipes = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
        }  # it ends with us, even if we are killed
        with subprocess.Popen(["bash", SCRIPT, folder, "run"], start_new_session=True, **pipes) as cluster:
            assert cluster.stdout.readline() == b"up\n"
            yield Path(folder)


def job_processes(home):
    found = []
    for pid in shell("bash", SCRIPT, home, "pids").split():
        with suppress(psutil.Error):
            if (process := psutil.Process(int(pid))).environ().get("SLURM_JOB_ID"):
                found.append(process)
    return found


def task_of(job, home):
    for process in job_processes(home):
        with suppress(psutil.Error):
            if (
                process.environ()["SLURM_JOB_ID"] == job
                and "pppo_megatron.cluster.launch.task" in process.cmdline()
            ):
                return process


@pytest.fixture(autouse=True)
def leaves_nothing(home, monkeypatch):
    monkeypatch.setenv("PATH", f"{home / 'bin'}:{os.environ['PATH']}")
    yield
    queued = shell("squeue", "--noheader")
    shell("scancel", "--user=root")
    wait_until(lambda: not shell("squeue", "--noheader") and not job_processes(home), 90)
    assert not queued


class Queued:
    """A detached launch."""

    def __init__(self, pppo, cluster, *words):
        status, out, err = pppo("launch", *words, cluster, "--detach")
        assert status == 0, err
        self.pppo, self.cluster, self.name = pppo, cluster, out.strip()

    def job(self, state="all"):
        jobs = shell(
            "squeue", "--noheader", f"--name={self.name}", f"--states={state}", "--format=%i"
        ).split()
        return max(jobs, key=int, default=None)

    def ask(self, action, *flags):
        return self.pppo("job", action, self.name, self.cluster, *flags)


def logged_steps(output):
    return [json.loads(line)["step"] for line in (output / "metrics.jsonl").read_text().splitlines()]


def assert_trained(output, toy_task, steps):
    assert logged_steps(output) == list(range(1, steps + 1))
    before, after = (
        load_file(folder / "model.safetensors") for folder in (toy_task / "model", output / "hf")
    )
    assert before.keys() == after.keys()
    assert all(torch.allclose(before[name], after[name], atol=0.05) for name in before)
    assert not any(torch.equal(before[name], after[name]) for name in before)


def server_hosts(log):
    return sorted(re.findall(r"SGLang server \d+ \(http://([\d.]+):\d+\) is up", log))


@pytest.mark.sglang
def test_colocated_on_two_offline_nodes_through_nemo(small_run, toy_task, site, tmp_path):
    cached = tmp_path / "hub cache" / "models--pppo--toy"
    shutil.copytree(toy_task / "model", cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    (tmp_path / ODD).mkdir(parents=True)
    shutil.copy(toy_task / "problems.jsonl", tmp_path / ODD)
    odd = [f"output_dir={ODD}/run", f"data.train={ODD}/problems.jsonl", "model.path=pppo/toy"]
    settings = ["steps=2", "validation.size=0", "parallel.data=2", "rollout.engine=sglang", *odd]
    done = subprocess.run(
        [Path(sys.executable).with_name("nemo"), "pppo", "train", *small_run, *settings, site()],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cached.parent), "HF_TOKEN": TOKEN},
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(set(server_hosts(done.stdout))) == 2
    assert_trained(output := tmp_path / ODD / "run", toy_task, 2)
    assert yaml.safe_load((output / "config.yaml").read_text())["data"]["train"] == f"{ODD}/problems.jsonl"
    written = [*tmp_path.rglob("*"), *Path(os.environ["NEMORUN_HOME"]).rglob("*")]
    for path in (path for path in written if path.is_file() and path.suffix not in (".py", ".pyc")):
        assert not re.search(
            TOKEN.encode() + rb"|(?<![0-9a-f])[0-9a-f]{48}(?![0-9a-f])", path.read_bytes()
        ), path


@pytest.mark.sglang
def test_disaggregated_with_two_ranks_on_each_of_two_nodes(pppo, small_run, toy_task, site, tmp_path):
    fleet = ["rollout.engine=sglang", "rollout.sglang.placement=disaggregated", "rollout.sglang.nodes=1"]
    settings = ["steps=2", "validation.size=0", "parallel.tensor=2", "parallel.data=2", *fleet]
    status, out, err = pppo("launch", *small_run, *settings, site(gpus_per_node=2))
    assert status == 0, out + err
    assert "started on n[1-3]" in out and server_hosts(out) == ["10.99.0.4"]
    assert_trained(tmp_path / "run", toy_task, 2)


def test_a_run_outlives_its_deadline_a_time_out_and_pre_emption(
    pppo, home, small_run, toy_task, site, tmp_path
):
    output, settings = tmp_path / "run", ["steps=10", "validation.size=0", "checkpoint.every=1"]
    cluster = site(time_limit="00:01:00", sbatch=["exclusive"])
    launch = Queued(pppo, cluster, *small_run, *settings)

    log, jobs = tmp_path / "jobs" / launch.name / "log.out", []

    def next_job():
        """Given more time, in case the machine is too busy to start it within a minute."""
        jobs.append(wait_until(lambda: re.findall(r"job (\d+) started", log.read_text())[len(jobs) :])[0])
        shell("scontrol", "update", f"JobId={jobs[-1]}", "TimeLimit=20")
        return jobs[-1]

    def frozen_job():
        """Stopped after a step, so that the test finds it mid-run however fast the machine is."""
        job = next_job()
        trainer = wait_until(lambda: task_of(job, home))
        wait_until(
            lambda: re.search(r"^step \d", log.read_text().rpartition(" started on ")[2], re.M), pause=0.02
        )
        trainer.suspend()
        return job, trainer

    def pre_empt(job, trainer):
        urgent = ["--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true"]
        shell("sbatch", *urgent)
        wait_until(lambda: launch.job("RUNNING") != job)
        with suppress(psutil.NoSuchProcess):
            trainer.kill()

    job, trainer = frozen_job()
    deadline = float(trainer.environ()["PPPO_DEADLINE"])
    started = int(
        shell("env", "SLURM_TIME_FORMAT=%s", "squeue", "--noheader", f"--jobs={job}", "--format=%S")
    )
    assert started + 45 < deadline < started + 60
    wait_until(lambda: time.time() > deadline)
    trainer.resume()
    wait_until(lambda: launch.job() != job)

    job, trainer = frozen_job()
    shell("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    wait_until(lambda: launch.job() != job)

    job, trainer = frozen_job()
    pre_empt(job, trainer)
    wait_until(lambda: launch.job("PENDING"))
    shell("scontrol", "update", f"JobId={job}", "Partition=scavenge")
    shell("scontrol", "update", f"JobId={job}", "StartTime=now")
    pre_empt(*frozen_job())
    next_job()

    status, out, err = launch.ask("logs", "--follow")
    assert status == 0, out + err
    story = "saved a checkpoint.*cut off by its time limit.*will start again.*was pre-empted; job.*finished"
    assert re.search(story, launch.ask("status")[1], re.DOTALL)
    assert_trained(output, toy_task, 10)


def test_a_trainer_that_keeps_failing_ends_its_chain(pppo, small_run, site):
    status, out, err = pppo(
        "launch", *small_run, "validation.size=0", "rollout.max_log_prob_gap=1e-30", site()
    )
    assert status == 1 and out.count(" started on ") == 2
    assert re.search("failed: at step 1 .* log-probs differ .* second job in a row", err)


def test_a_run_without_signal_is_not_retried(pppo, small_run, site):
    no_signal = ["rollout.max_response_tokens=2", "optimizer.max_idle_steps=3", "checkpoint.every=1"]
    status, out, err = pppo("launch", *small_run, "validation.size=0", *no_signal, site())
    assert status == 1 and out.count(" started on ") == 1
    assert "3 steps in a row had no signal" in err


def test_what_a_task_saves_on_sigterm_counts_as_progress(pppo, small_run, site, tmp_path):
    """Jobs 2 and 3 save only after Slurm has cut them off. Jobs 1, 4 and 5 fail."""
    launch = Queued(pppo, site(sbatch=["hold"]), *small_run)
    folder, saved = tmp_path / "jobs" / launch.name, tmp_path / "run" / "checkpoints"
    (folder / "task.sh").write_text(
        f"cd {folder}; echo >>count; job=$(wc -l <count); mkdir -p {saved}\n"
        f"trap 'sleep 1; touch {saved}/$job; exit 143' TERM\n"
        "((job == 2 || job == 3)) || exit 1\n"
        "scontrol update JobId=$SLURM_JOB_ID EndTime=now+1; while sleep 0.2; do :; done\n"
    )

    def has_ended():
        if job := launch.job("PENDING"):
            shell("scontrol", "release", job)
        return "second job in a row" in launch.ask("status")[1]

    wait_until(has_ended, pause=2)
    status, out, _ = launch.ask("logs", "--follow")
    assert status == 1 and out.count(" started on ") == 5 and out.count("cut off by its time limit") == 2


def test_bad_input_on_two_nodes_is_not_retried(pppo, small_run, toy_task, site, tmp_path):
    data = Path(shutil.copy(toy_task / "problems.jsonl", tmp_path))
    launch = Queued(pppo, site(sbatch=["hold"]), *small_run, f"data.train={data}", "parallel.data=2")
    data.unlink()
    shell("scontrol", "release", launch.job())
    status, out, err = launch.ask("logs", "--follow")
    assert status == 2 and out.count(" started on ") == 1
    assert f"failed: {data}: no such file" in err


@pytest.mark.sglang
def test_a_fleet_that_cannot_start_fails_the_job(pppo, small_run, site):
    fleet = ["rollout.engine=sglang", "rollout.sglang.placement=disaggregated", "rollout.sglang.nodes=1"]
    status, out, err = pppo("launch", *small_run, *fleet, "rollout.sglang.flags=[--no-such-flag]", site())
    assert status == 1 and "unrecognized arguments: --no-such-flag" in out
    assert re.search("failed: SGLang server 0 .* did not start", err)


def test_cancelling_ends_the_chain(pppo, home, small_run, site, tmp_path):
    cluster, endless = site(), ["steps=100000", "validation.size=0", "checkpoint.every=100000"]
    status, out, _ = pppo("launch", *small_run, *endless, "--each=seed=1,2", cluster, "--detach")
    ours, theirs = out.split()
    held = Queued(pppo, site(sbatch=["hold"]), *small_run)
    assert status == 0 and "is PENDING" in held.ask("status")[1]
    for seed in (1, 2):
        wait_until((tmp_path / "run" / f"seed-{seed}" / "rollouts" / "step-000002.jsonl").exists)
    assert pppo("job", "status", cluster)[1].count("is RUNNING") == 2
    assert pppo("job", "cancel", ours, cluster)[0] == 0
    shell("scancel", f"--name={theirs}")
    shell("scancel", held.job())
    for name in (ours, theirs, held.name):
        status, _, err = pppo("job", "logs", name, cluster, "--follow")
        assert status == 128 + signal.SIGTERM and "was cancelled" in err
    for output in (tmp_path / "run" / "seed-1", tmp_path / "run" / "seed-2"):
        saved = [path.name for path in (output / "checkpoints").glob("step-*")]
        assert saved == [f"step-{logged_steps(output)[-1]:06}"]


def test_what_slurm_refuses_is_said_and_leaves_no_launch(pppo, small_run, site, tmp_path):
    status, _, err = pppo("launch", *small_run, site(partition="nowhere"))
    assert status == 2 and "invalid partition specified: nowhere" in err
    assert not any((tmp_path / "jobs").iterdir())


def test_evaluation(pppo, toy_task, site, tmp_path):
    settings = ["evaluation.questions=4", "evaluation.samples=2", "evaluation.max_response_tokens=28"]
    words = [toy_task / "model", toy_task / "problems.jsonl", f"output_dir={tmp_path / ODD}", *settings]
    status, out, err = pppo("launch", "eval", *words, site())
    assert status == 0, out + err
    (samples,) = (tmp_path / ODD / "samples").iterdir()
    assert len(samples.read_text().splitlines()) == 4


@pytest.fixture
def over_ssh(home, site, tmp_path, monkeypatch):
    """Writes a cluster file with `ssh_host`.

    The server runs on the login host for one connection at a time, through a pipe, and listens nowhere.
    """
    for key in ("host", "user"):
        shell("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key)
    (tmp_path / "sshd_config").write_text(
        f"HostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\nStrictModes no\nUsePAM yes\n"
        f"SetEnv SLURM_CONF={home}/slurm.conf NEMORUN_HOME={tmp_path} OMP_NUM_THREADS=1 "
        f"PYTHONPATH={Path(__file__).parents[2]}\n"
    )
    Path("/run/sshd").mkdir(exist_ok=True)
    (tmp_path / "ssh_config").write_text(
        f"ProxyCommand bash {SCRIPT} {home} on login {shutil.which('sshd')} -i -f {tmp_path}/sshd_config\n"
        f"IdentityFile {tmp_path}/user\nUserKnownHostsFile {tmp_path}/known\nBatchMode yes\n"
    )
    (tmp_path / "known").write_text(f"login {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {tmp_path}/ssh_config "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return partial(site, ssh_host="login", ssh_python=sys.executable)


def test_a_users_files_travel_over_ssh_and_later_edits_stay_behind(
    pppo, over_ssh, small_run, toy_task, site, tmp_path, monkeypatch
):
    files = {
        "base.yaml": "extends: quickstart\ndata: {chat_template: plain.jinja}\nalgorithm: {name: 'mine.py:Mine'}",
        "recipe.yaml": "extends: base.yaml\ngrading: {verifier: 'check:check'}",
        "plain.jinja": "{{ messages[-1].content }}",
        "mine.py": "from pppo_megatron.methods import PPPO\nimport helper\n"
        "class Mine(PPPO):\n    def metrics(self, groups):\n        return {'mine': helper.NUMBER}",
        "check.py": "def check(question, response, gold):\n"
        "    import helper\n    return {'score': gold in response[-9:], 'mine': helper.NUMBER}",
        "helper.py": "NUMBER = 7",
    }
    (tmp_path / "my laptop").mkdir()
    monkeypatch.chdir(tmp_path / "my laptop")
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name, text in files.items():
        Path(name).write_text(text)
    words = ["recipe.yaml", *small_run[1:], "validation.size=0"]
    launch = Queued(pppo, over_ssh(sbatch=["hold"]), *words, "steps=1")
    Path("helper.py").write_text("NUMBER = 80")
    shell("scontrol", "release", launch.job())
    status, out, err = launch.ask("logs", "--follow")
    assert status == 0, out + err

    launch = Queued(pppo, site(sbatch=["hold"]), *words, "steps=2")  # resumes, from a copy with another path
    Path("helper.py").write_text("NUMBER = 900")
    shell("scontrol", "release", launch.job())
    status, out, err = launch.ask("logs", "--follow")
    assert status == 0, out + err
    lines = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert [(line["mine"], line["verifier/mine"]) for line in lines] == [(7, 7), (80, 80)]


def test_conversion_over_ssh(pppo, over_ssh, toy_task, tmp_path):
    cluster = over_ssh()
    status, out, err = pppo("launch", "convert", toy_task / "model", tmp_path / ODD, cluster)
    assert status == 0, out + err
    assert (tmp_path / ODD / "pppo.json").exists()
    assert "finished" in pppo("job", "status", cluster)[1]

    recipe = {"model": {"path": f"/{ODD}"}, "data": {"train": "x.jsonl"}, "output_dir": str(tmp_path / "run")}
    (tmp_path / "my recipe.yaml").write_text(yaml.safe_dump(recipe))
    status, _, err = pppo("launch", tmp_path / "my recipe.yaml", cluster)
    assert status == 2 and repr(f"/{ODD}") in err
