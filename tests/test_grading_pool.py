"""The workers' limits and failures."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pppo_megatron.data.problem import Problem
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rewards.verdict import EXHAUSTED, UNFINISHED, Verdict
from pppo_megatron.rewards.workers import Limits

PATIENCE = 300  # seconds of wall-clock time, which a busy machine needs and a passing test never waits out
RIGHT = Verdict(1.0, True)
WRONG = Verdict(0.0, False)
PROBLEM = Problem("id", "question", "43")
VERIFIER = """
import os, pathlib, subprocess, sys, time

def check(question, response, gold):
    print("chatter")
    if response == "wait":
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        while not os.path.exists("go"):
            time.sleep(0.01)
    if response == "tower":
        pathlib.Path("pids").write_text(f"{os.getpid()}\\n")
        9**9**9**9
    if response == "slow":
        time.sleep(2)
    if response == "slow once" and not os.path.exists("seen"):
        pathlib.Path("seen").touch()
        time.sleep(1000)
    if response == "sleep":
        time.sleep(1000)
    if response == "hog":
        held = b"x" * 2**27
        time.sleep(1000)
    if response == "crowded":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        rivals = [subprocess.Popen(["yes"], stdout=subprocess.DEVNULL) for _ in range(4)]
        end = time.process_time() + 0.2
        while time.process_time() < end:
            pass
        for rival in rivals:
            rival.kill()
    if response == "crash":
        os._exit(3)
    if response == "raise":
        raise KeyError("oops")
    if response == "score":
        return float("nan")
    return (question, gold) == ("question", "43") and response != "wrong" and "torch" not in sys.modules

def short(response):
    return True
"""
PARENT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
from pppo_megatron.data.problem import Problem
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rewards.settings import GradingSettings
print("main", {"sympy", "math_verify", "torch"} & set(sys.modules), flush=True)
try:
    with Grader(GradingSettings(verifier="mine:check", time_limit_seconds=600)) as grader:
        grader.submit(Problem("", "", ""), "tower").result()
except KeyboardInterrupt:
    pass
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(VERIFIER)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def custom(**settings):
    return Grader(GradingSettings(**{"verifier": "mine:check", "workers": 1} | settings))


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def busy_worker(folder):
    pids = folder / "pids"
    wait_for(lambda: pids.exists() and pids.read_text().endswith("\n"))
    return psutil.Process(int(pids.read_text().split()[0]))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_plain_cases_start_no_process():
    before = psutil.Process().children()
    with Grader(GradingSettings()) as grader:
        futures = [grader.submit(PROBLEM, f"8 + 4 </think> Answer: {n}") for n in (43, 44)]
        assert [future.result(timeout=0).correct for future in futures] == [True, False]
        assert psutil.Process().children() == before


@pytest.mark.parametrize("verifier", ["mine:check", "mine.py:check"])
def test_a_verifier_decides(verifier):
    with custom(verifier=verifier) as grader:
        assert grader.submit(PROBLEM, "right").result() == RIGHT
        assert grader.submit(PROBLEM, "wrong").result() == WRONG
        assert grader.submit(PROBLEM, "right", truncated=True).result() == UNFINISHED


@pytest.mark.parametrize(
    ("verifier", "cause"),
    [
        ("mine", "module:name"),
        ("", "module:name"),
        ("absent:check", "No module named 'absent'"),
        ("absent.py:check", "No such file"),
        ("mine:absent", "no function or class named absent"),
        ("mine:short", "must take"),
    ],
)
def test_a_bad_verifier_is_refused_at_once(verifier, cause):
    with pytest.raises(InputError, match=cause):
        custom(verifier=verifier)


@pytest.mark.parametrize(
    ("response", "cause"),
    [("raise", "KeyError.*mine.py"), ("score", "problem id .*question.*nan"), ("crash", "exit status 3")],
)
def test_a_failing_verifier_stops_the_run(response, cause):
    with custom() as grader, pytest.raises(RunError, match=cause):
        grader.submit(PROBLEM, response).result()


@pytest.mark.parametrize(
    ("response", "limits"),
    [
        ("tower", {"time_limit_seconds": 0.3}),
        ("sleep", {"time_limit_seconds": 0.3}),
        ("hog", {"time_limit_seconds": 600, "memory_limit_mb": 64}),
    ],
)
def test_an_exhausting_answer_is_wrong_and_costs_the_next_nothing(response, limits):
    with custom(timeout_is_wrong=True, **limits) as grader:
        futures = [grader.submit(PROBLEM, text) for text in (response, "right")]
        assert [future.result(timeout=PATIENCE) for future in futures] == [EXHAUSTED, RIGHT]


def test_a_verifier_that_takes_two_seconds_still_pays():
    with custom() as grader:
        assert grader.submit(PROBLEM, "slow").result(timeout=PATIENCE) == RIGHT


@pytest.mark.parametrize(
    ("response", "limits", "remedy"),
    [
        ("sleep", {"time_limit_seconds": 0.2}, "grading.time_limit_seconds"),
        ("hog", {"memory_limit_mb": 64}, "grading.memory_limit_mb"),
    ],
)
def test_a_verifier_that_runs_into_a_limit_stops_the_run(response, limits, remedy):
    with custom(**limits) as grader, pytest.raises(RunError, match=f"problem id.*3 times.*{remedy}"):
        grader.submit(PROBLEM, response).result(timeout=PATIENCE)


def test_a_verifier_that_runs_out_of_time_once_is_tried_again(caplog):
    with custom(time_limit_seconds=0.5) as grader:
        assert grader.submit(PROBLEM, "slow once").result(timeout=PATIENCE) == RIGHT
    assert "took more than 0.5 s" in caplog.text


def test_a_verifier_edited_during_a_run_is_not_used(folder):
    with custom() as grader:
        (folder / "mine.py").write_text("def check(question, response, gold): return 0")
        with pytest.raises(RunError, match="edited during the run"):
            grader.submit(PROBLEM, "crash").result(timeout=PATIENCE)


@pytest.mark.parametrize(("cores", "ranks", "workers"), [(2, 1, 2), (12, 1, 12), (64, 8, 8), (200, 2, 16)])
def test_the_pool_is_the_ranks_share_of_the_cores(monkeypatch, cores, ranks, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert Limits.of(GradingSettings()).workers == workers


def test_the_stored_settings_of_an_older_run_still_hold():
    stored = {"verifier": None, "workers": 2, "time_limit_seconds": 1.5, "memory_limit_mb": 1024}
    assert Limits.of(GradingSettings(**stored)) == Limits(2, 1.5, 1024, exhausted_is_wrong=True)


def test_waiting_for_a_busy_cpu_is_not_charged():
    with custom(time_limit_seconds=0.7) as grader:
        assert grader.submit(PROBLEM, "crowded").result(timeout=PATIENCE) == RIGHT


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_worker_is_replaced_and_its_job_retried(folder, sent):
    with custom(time_limit_seconds=600) as grader:
        future = grader.submit(PROBLEM, "wait")
        busy_worker(folder).send_signal(sent)
        (folder / "go").touch()
        assert future.result(timeout=PATIENCE) == RIGHT
    assert len(set((folder / "pids").read_text().split())) == 2


def test_closing_ends_workers_and_fails_what_waits(folder):
    with custom(time_limit_seconds=600) as grader:
        futures = [grader.submit(PROBLEM, "wait") for _ in range(3)]
        worker = busy_worker(folder)
    assert not worker.is_running()
    assert all(isinstance(future.exception(timeout=0), RunError) for future in futures)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_quietly_with_the_parent(folder, sent):
    (folder / "parent.py").write_text(PARENT)
    with subprocess.Popen(
        [sys.executable, "parent.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    ) as parent:
        try:
            worker = busy_worker(folder)
        finally:
            os.killpg(parent.pid, sent)
        wait_for(lambda: has_ended(worker))
        assert parent.communicate(timeout=PATIENCE) == (b"main set()\n", b"chatter\n")


@pytest.mark.slow
def test_hostile_text_is_wrong_and_holds_nothing_up():
    pytest.importorskip("math_verify")
    units = [
        "{",
        r"\boxed{",
        "Answer: ",
        "answer:",
        " ",
        "1",
        "1,",
        "1 ",
        "$",
        "(",
        "*",
        r"\text{",
        "1+",
        "a ",
    ]
    texts = [lead + unit * 200_000 for unit in units for lead in ("", "Answer: 1")]
    texts += [rf"\boxed{{{unit * (990 // len(unit))}}}" for unit in ("1", "1 ", "1,", "* ", ". ", "a ", "9!")]
    texts += [r"\boxed{" + "(" * 450 + "1" + ")" * 450 + "}", r"\boxed{\binom{10^{12}}{10^{11}}}"]
    with Grader(GradingSettings(workers=1, time_limit_seconds=0.3)) as grader:
        started = time.thread_time()
        futures = [grader.submit(PROBLEM, text) for text in texts]
        futures += [grader.submit(Problem("", "", "B", "choice"), text) for text in texts]
        assert time.thread_time() - started < 20
        assert not any(future.result(timeout=PATIENCE).correct for future in futures)


def test_cancelling_one_of_two_equal_answers_leaves_the_other():
    pytest.importorskip("math_verify")
    with Grader(GradingSettings(workers=1)) as grader:
        first, second = (grader.submit(PROBLEM, r"\boxed{86/2}") for _ in range(2))
        assert first.cancel()
        assert second.result(timeout=PATIENCE) == RIGHT
        assert grader.submit(PROBLEM, r"Again \boxed{86/2}").done()
