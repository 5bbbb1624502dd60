"""`pppo job`: show or cancel a launched run."""

from argparse import ArgumentParser, Namespace

from pppo_megatron.cluster.launch.jobs import find_launches, follow
from pppo_megatron.cluster.launch.remote import LoginNode
from pppo_megatron.cluster.launch.settings import load_cluster
from pppo_megatron.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["status", "logs", "cancel"])
    parser.add_argument(
        "name", nargs="?", help="a launch; by default, all for status and the latest for logs"
    )
    parser.add_argument("--cluster", required=True, help="the cluster file that it was launched with")
    parser.add_argument(
        "--follow", action="store_true", help="show the log to its end, and exit as the job did"
    )


def run(arguments: Namespace) -> None:
    cluster = load_cluster(arguments.cluster)
    action = arguments.action
    name = arguments.name
    if action == "cancel" and not name:
        raise InputError("name the launch to cancel; `pppo job status` lists them")
    if cluster.ssh_host:
        words = [action, name] if name else [action]
        if arguments.follow:
            words.append("--follow")
        return LoginNode(cluster).run("job", words)
    launches = find_launches(cluster, name)
    if action == "status":
        print(*(launch.describe() for launch in launches), sep="\n")
    elif action == "cancel":
        launches[0].cancel()
    elif arguments.follow:
        follow(launches[-1:])
    else:
        launches[-1].show_log()
