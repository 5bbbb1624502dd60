"""The CPU time that driving an SGLang fleet costs the leading rank, against a stand-in that answers at once.

    python tools/bench/fleet.py --responses r1_responses.jsonl

A step is 32 questions × 72 requests on 8 servers. Every response is real reasoning, repeated to 10,240 tokens
and ending just in time, so all are decoded and graded. The peer is a plain asyncio client with math-verify.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import resource
import socket
import tempfile
import time
from contextlib import closing
from functools import cache
from pathlib import Path

import aiohttp
import math_verify
import torch
from aiohttp import web
from measure import CAP, PROMPT, header, row

from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.model.source import ModelSource, open_model
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rollout.engine import Sampling
from pppo_megatron.rollout.handover import hand_over
from pppo_megatron.rollout.sampler import Plan, Sampler
from pppo_megatron.rollout.sglang.engine import SglangEngine
from pppo_megatron.rollout.sglang.settings import SglangSettings
from pppo_megatron.world import World

QUESTIONS = 32
ETA = 0.35
SERVERS = 8
GPU_STEP_SECONDS = QUESTIONS * (86 + 1.4) / 8  # estimated: decoding + training a question, Qwen3-4B, 8 H100s


def stand_in(listeners: list[socket.socket], responses: list[list[int]]) -> None:
    """Answers as SGLang would, with the end of one of `responses`."""
    info = {"version": "1.0.1", "dtype": "auto", "tp_size": 1, "max_req_input_len": PROMPT + CAP}
    info |= {"enable_priority_scheduling": True, "ranks": [{"checksums": {}}]}

    @cache
    def reply(number: int, length: int, log_probs: bool) -> bytes:
        tokens = responses[number][-length:]
        finish = {"type": "stop", "matched": tokens[-1]}
        meta: dict[str, object] = {"finish_reason": finish, "weight_version": "0", "cached_tokens": 0}
        if log_probs:
            meta["output_token_logprobs"] = [[-0.1234567910432816, token, None] for token in tokens]
        return json.dumps({"output_ids": tokens, "meta_info": meta}, separators=(",", ":")).encode()

    async def answer(request: web.Request) -> web.Response:
        if request.path != "/generate":
            return web.json_response(info)
        body = await request.json()
        parameters = body["sampling_params"]
        number = parameters["sampling_seed"] % len(responses)
        content = reply(number, parameters["max_new_tokens"], body["return_logprob"])
        return web.Response(body=content, content_type="application/json")

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, sock=listeners, backlog=4096, print=None)


def ours(source: ModelSource, urls: list[str], prompts: list[Prompt]) -> list[int]:
    """The length of every response that was graded."""
    world = World(torch.device("cpu"))
    settings = SglangSettings(placement="disaggregated", urls=tuple(urls), sync="disk")
    with tempfile.TemporaryDirectory() as folder, Grader(GradingSettings()) as grader:
        parts = source.folder, torch.float32, source.end_ids, PROMPT + CAP, world, Path(folder)
        with closing(SglangEngine(settings, *parts)) as engine:
            hand_over(engine, [])
            plan = Plan(8, CAP, Sampling(), 8, lambda ids, _: prefix_length(ETA, len(ids)), log_probs=True)
            groups = Sampler(engine, grader, source.decode, world).sample(prompts, plan, 0)
    lengths = []
    for group in groups:
        for output in group.outputs:
            lengths.append(len(output.ids))
            lengths += [output.prefix_length + ending.length for ending in output.continuations]
    return lengths


async def plain(source: ModelSource, urls: list[str], prompts: list[Prompt]) -> list[int]:
    lengths: list[int] = []

    async def respond(prompt: Prompt, prefix: list[int], seed: int, url: str) -> None:
        parameters = {"max_new_tokens": CAP - len(prefix), "sampling_seed": seed}
        body = {"input_ids": prompt.ids + prefix, "sampling_params": parameters, "return_logprob": not prefix}
        async with session.post(f"{url}/generate", json=body) as response:
            tokens = prefix + (await response.json())["output_ids"]
        reply = source.tokenizer.decode(tokens[:-1]).rpartition("</think>")[2]
        math_verify.verify(math_verify.parse(f"${prompt.problem.answer}$"), math_verify.parse(reply))
        lengths.append(len(tokens))
        if not prefix:
            cut = tokens[: prefix_length(ETA, len(tokens))]
            await asyncio.gather(*(respond(prompt, cut, seed * 8 + i, url) for i in range(8)))

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        seeds = range(8 * len(prompts))
        await asyncio.gather(*(respond(prompts[seed // 8], [], seed, urls[seed % SERVERS]) for seed in seeds))
    return lengths


def cpu_seconds() -> tuple[float, float]:
    """Of this process's threads, and of its children that have ended: the grader's workers."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time(), children.ru_utime + children.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--responses", type=Path, required=True, help="JSONL with a `response` on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="the peer runs at the first")
    arguments = parser.parse_args()
    source = open_model(arguments.model)
    cases = [json.loads(line) for line in arguments.responses.read_text().splitlines()]
    encoded = [source.tokenizer.backend_tokenizer.encode(case["response"]).ids for case in cases]
    responses = [(ids * (CAP // len(ids) + 1))[1 - CAP :] + source.end_ids[:1] for ids in encoded]
    listeners = [socket.create_server(("127.0.0.1", 0), backlog=4096) for _ in range(SERVERS)]
    urls = [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    forking = multiprocessing.get_context("fork")
    forking.Process(target=stand_in, args=(listeners, responses), daemon=True).start()
    source.decode([])  # builds its table, once a run
    os.environ["SGLANG_ADMIN_API_KEY"] = "stand-in"

    header("client", "requests", "own CPU s", "graders' CPU s", "own, of the GPU step", "own ms a request")
    costs = {}
    shares = []
    for name, scale in [("ours", scale) for scale in arguments.scales] + [("plain", arguments.scales[0])]:
        golds = [cases[number % len(cases)]["gold"] for number in range(QUESTIONS * scale)]
        prompts = [Prompt(Problem(str(n), "", gold), responses[0][:PROMPT]) for n, gold in enumerate(golds)]
        before = cpu_seconds()
        lengths = ours(source, urls, prompts) if name == "ours" else asyncio.run(plain(source, urls, prompts))
        own, graders = (after - start for after, start in zip(cpu_seconds(), before, strict=True))
        assert lengths == [CAP] * len(prompts) * 72, f"{name} did other work"
        costs[name, scale] = own + graders
        share = own / (GPU_STEP_SECONDS * scale)
        if name == "ours":
            shares.append(share)
        row(
            name,
            len(lengths),
            f"{own:.1f}",
            f"{graders:.1f}",
            f"{share:.2%}",
            f"{own / len(lengths) * 1000:.2f}",
        )
    ratio = costs["plain", arguments.scales[0]] / costs["ours", arguments.scales[0]]
    print(json.dumps({"ratio": ratio, "share_of_gpu_step": max(shares), "growth": shares[-1] / shares[0]}))


if __name__ == "__main__":
    main()
