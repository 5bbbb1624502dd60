"""The workers' limits and failures, and `pppo grade`."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pppo_megatron.cli.grade import grade_file
from pppo_megatron.data.problem import Problem
from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rewards.verdict import EXHAUSTED, UNFINISHED, Verdict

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
import sys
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
    deadline = time.monotonic() + 60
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
        assert [future.result(timeout=60) for future in futures] == [EXHAUSTED, RIGHT]


def test_waiting_for_a_busy_cpu_is_not_charged():
    with custom(time_limit_seconds=0.7) as grader:
        assert grader.submit(PROBLEM, "crowded").result(timeout=60) == RIGHT


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_worker_is_replaced_and_its_job_retried(folder, sent):
    with custom(time_limit_seconds=600) as grader:
        future = grader.submit(PROBLEM, "wait")
        busy_worker(folder).send_signal(sent)
        (folder / "go").touch()
        assert future.result(timeout=60) == RIGHT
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
        assert parent.communicate(timeout=60) == (b"main set()\n", b"chatter\n")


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
        assert not any(future.result(timeout=120).correct for future in futures)


def test_cancelling_one_of_two_equal_answers_leaves_the_other():
    pytest.importorskip("math_verify")
    with Grader(GradingSettings(workers=1)) as grader:
        first, second = (grader.submit(PROBLEM, r"\boxed{86/2}") for _ in range(2))
        assert first.cancel()
        assert second.result(timeout=120) == RIGHT
        assert grader.submit(PROBLEM, r"Again \boxed{86/2}").done()


def test_the_command_reads_files_as_saved_and_keeps_numbers_as_typed(folder, capsys):
    lines = [
        '{"gold": 12345678901234567890.5, "response": "Answer: 12345678901234567890.5"}',
        "",
        '{"gold": 1e-7, "response": "Answer: 0.0000001", "truncated": null}',
        '{"gold": 7, "response": "Answer: 7", "truncated": true}',
        '{"gold": "B", "response": "So\u2028the answer is B.", "answer_type": "choice", "id": 4}',
    ]
    (folder / "in.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    grade_file("in.jsonl", GradingSettings())
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert printed == [{"correct": correct} for correct in (True, True, False, True)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'\n{"gold": "1"}', "line 2: `response`"),
        (b'{"gold": null, "response": "1"}', "`gold`"),
        (b'{"gold": " ", "response": "1"}', "`gold`"),
        (b'{"gold": "12", "response": "1", "answer_type": "choice"}', "letter"),
        (b'{"gold": "1", "response": "1", "answer_type": "code"}', "`answer_type`"),
        (b"\n", "empty"),
        (b"[1]", "not an object"),
        (b"gold,response", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        ("{}".encode("utf-16"), "UTF-8"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_command_names_what_is_wrong_with_a_file(folder, capsys, content, cause):
    if content:
        (folder / "in.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        grade_file("in.jsonl", GradingSettings())
    assert capsys.readouterr().out == ""
