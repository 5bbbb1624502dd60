"""`pppo show RUN`: print what the model wrote."""

import json
import textwrap
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace

from pppo_megatron.data.cells import printable
from pppo_megatron.report.samples import ShownContinuation, ShownOutput, ShownQuestion, read_samples
from pppo_megatron.training.folder import RunFolder

DEFAULT_QUESTIONS = 3
PREFIX_END = "⟦end of prefix⟧"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the output_dir of a training run, finished or not")
    parser.add_argument("--step", type=int, help="by default, the latest")
    parser.add_argument(
        "--validation", action="store_true", help="a validation's samples, in place of training's"
    )
    parser.add_argument("--right", action="store_true", help="outputs that were graded right")
    parser.add_argument("--wrong", action="store_true", help="outputs that finished and were graded wrong")
    parser.add_argument("--cut-off", action="store_true", help="outputs that ran into the response cap")
    parser.add_argument(
        "--timed-out", action="store_true", help="outputs whose grading, or a continuation's, did"
    )
    parser.add_argument(
        "--question", metavar="TEXT", help="questions with this id, or that contain this text"
    )
    parser.add_argument(
        "--all", action="store_true", help=f"every question, and not the first {DEFAULT_QUESTIONS}"
    )
    parser.add_argument("--json", action="store_true", help="one line for each output, of every question")


def run(arguments: Namespace) -> None:
    step, questions = read_samples(RunFolder(arguments.run), arguments.step, arguments.validation)
    chosen = _chosen(questions, arguments)
    if arguments.json:
        for question in chosen:
            about = {"step": step} | asdict(replace(question, outputs=[]))
            del about["outputs"]
            for output in question.outputs:
                print(json.dumps(about | asdict(output)))
        return
    shown = chosen if arguments.all else chosen[:DEFAULT_QUESTIONS]
    title = "Validation after step" if arguments.validation else "Step"
    if _filters_outputs(arguments) or arguments.question is not None:
        print(f"{title} {step}: matches in {len(chosen)} of {len(questions)} questions")
    else:
        print(f"{title} {step}: {len(shown)} of {len(questions)} questions")
    for question in shown:
        print(printable(_question_text(question, arguments.validation)))
    if len(shown) < len(chosen):
        print(f"\n{len(chosen) - len(shown)} more; --all shows them.")


def _filters_outputs(arguments: Namespace) -> bool:
    return bool(arguments.right or arguments.wrong or arguments.cut_off or arguments.timed_out)


def _chosen(questions: list[ShownQuestion], arguments: Namespace) -> list[ShownQuestion]:
    """With several filters on outputs, one that passes any of them is shown."""

    def passes(output: ShownOutput) -> bool:
        if not _filters_outputs(arguments):
            return True
        if arguments.right and output.correct:
            return True
        if arguments.wrong and not (output.correct or output.truncated):
            return True
        if arguments.cut_off and output.truncated:
            return True
        return arguments.timed_out and any(response.timed_out for response in (output, *output.continuations))

    chosen, wanted = [], arguments.question
    for question in questions:
        outputs = list(filter(passes, question.outputs))
        if outputs and (wanted is None or wanted == question.question_id or wanted in question.question):
            chosen.append(replace(question, outputs=outputs))
    return chosen


def _question_text(question: ShownQuestion, validation: bool) -> str:
    aside = "" if question.kept else " (set aside by the method)"
    lines = [f"\nQuestion {question.question_id}{aside}", _indented(question.question, 1)]
    if question.gold:
        lines.append(f"Gold: {question.gold}")
    for output in question.outputs:
        heading = f"\n  Output {output.index}: {_grade(output)}"
        if not validation:
            heading += f", reward {output.reward:g}, advantage {output.advantage:+.2f}"
        lines += [heading, _indented(_output_text(output), 2)]
        if output.continuations:
            scores = " ".join(f"{continuation.score:g}" for continuation in output.continuations)
            lines.append(f"    Continuations' scores: {scores}")
        for number, continuation in enumerate(output.continuations):
            if continuation.text:
                lines += [
                    f"    Continuation {number}: {_grade(continuation)}",
                    _indented(continuation.text, 3),
                ]
    return "\n".join(lines)


def _output_text(output: ShownOutput) -> str:
    if output.prefix is None:
        return "(Its text was not kept: see logging.rollout_tokens.)"
    if output.prefix_length == output.length:
        return output.prefix
    return f"{output.prefix}{PREFIX_END}{output.text}"


def _grade(response: ShownContinuation) -> str:
    parts = [response.outcome, f"score {response.score:g}", f"{response.length} tokens"]
    if response.answer is not None:
        parts.insert(1, f"answer {response.answer}")
    return ", ".join(parts)


def _indented(text: str, depth: int) -> str:
    """A bar sets the model's text apart, so that none of it can pass for a heading."""
    return textwrap.indent(text, "  " * depth + "│ ", lambda _: True)
