"""Running the launcher on a login node, over the user's own `ssh`.

NeMo-Run's tunnel would only submit from there. Checking and staging need the cluster's files too.
"""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from pppo_megatron.cluster.launch.settings import Cluster


def forward(cluster: Cluster, command: str, words: Sequence[str], files: Sequence[str] = ()) -> None:
    """Run `pppo COMMAND --cluster FILE WORDS` there. Any word that is among `files` is sent along as a file."""
    assert cluster.ssh_host
    site = yaml.safe_dump(cluster.model_dump(mode="json", exclude={"ssh_host"}))
    texts = [site, *(Path(file).read_text(encoding="utf-8-sig") for file in files)]
    script = ["sent=$(mktemp -d) || exit", """trap 'rm -r "$sent"' EXIT"""]
    script += [f'printf %s {shlex.quote(text)} >"$sent/{number}"' for number, text in enumerate(texts)]
    quoted = [f'"$sent/{files.index(word) + 1}"' if word in files else shlex.quote(word) for word in words]
    python = shlex.quote(cluster.ssh_python.removeprefix("~/"))  # a session starts at home
    script += [f'{python} -m pppo_megatron {command} --cluster "$sent/0" {" ".join(quoted)} </dev/null']
    # On standard input, the script is read by bash, whatever the user's login shell is.
    done = subprocess.run(["ssh", cluster.ssh_host, "bash", "-l"], input="\n".join(script).encode())
    if done.returncode:
        sys.exit(done.returncode)
