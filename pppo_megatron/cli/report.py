"""`pppo report RUN…`: make tables and a page from runs."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="RUN", help="output folders of pppo train, eval or probe"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/report"), help="default: %(default)s")


def run(arguments: Namespace) -> None:
    from pppo_megatron.report.report import write_report

    folders = {folder.resolve(): folder for folder in arguments.folders}  # one named twice is still one seed
    print(write_report(list(folders.values()), arguments.output))
    log.info("the page is %s", arguments.output / "report.html")
