"""`pppo doctor`: check this machine's back ends against each other."""

from argparse import ArgumentParser, Namespace

from pppo_megatron.cli.arguments import add_overrides, is_setting

DEFAULT = "qwen3-0.6b"


def add_arguments(parser: ArgumentParser) -> None:
    # `parse_intermixed_args` has no default to fill into the help of a positional argument.
    parser.add_argument(
        "recipe", nargs="?", default=DEFAULT, help=f"whose engine, layout and type to check ({DEFAULT})"
    )
    add_overrides(parser, "rollout.engine=sglang")


def run(arguments: Namespace) -> None:
    from pppo_megatron.config import load_config

    if is_setting(arguments.recipe):  # settings with no recipe before them
        config = load_config(DEFAULT, [arguments.recipe, *arguments.overrides])
    else:
        config = load_config(arguments.recipe, arguments.overrides)

    from pppo_megatron.cluster.doctor.report import examine

    examine(config)
