"""Running the launcher on a login node, over the user's own `ssh`.

NeMo-Run's tunnel would only submit from there. Checking and staging need the cluster's files too.
"""

import base64
import os
import secrets
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from pppo_megatron.cluster.launch.settings import Cluster
from pppo_megatron.cluster.launch.user_files import UserFiles, is_loose_file
from pppo_megatron.config import Config
from pppo_megatron.parsing import flatten

CODE_SETTINGS = ("algorithm.name", "grading.verifier")


class LoginNode:
    """Runs one command on the cluster's `ssh_host`, with the files that were given to it before."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.folder = Path("/tmp", f"pppo-sent-{secrets.token_hex(8)}")
        self.files = UserFiles()

    def send_recipe(self, config: Config) -> str:
        """The path there of a recipe with these settings, which needs no other file of this machine."""
        values = dict(flatten(config.model_dump(mode="json", exclude_unset=True)))
        for key in CODE_SETTINGS:
            if values.get(key):
                values[key] = self._send_code(values[key])
        return self._send(yaml.safe_dump(values).encode())

    def send_named_file(self, word: str) -> str:
        """`word` or, if it is a setting that names code or a chat template on this machine, the same for there."""
        key, _, value = word.partition("=")
        if key in CODE_SETTINGS:
            return f"{key}={self._send_code(value)}"
        if key == "data.chat_template" and os.path.isfile(path := os.path.expanduser(value)):
            return f"{key}={self._send(Path(path).read_bytes())}"
        return word

    def run(self, command: str, words: Sequence[str]) -> None:
        """Run `pppo COMMAND --cluster FILE WORDS` there, and exit as it did if it failed."""
        cluster = self.cluster
        assert cluster.ssh_host
        site = cluster.model_dump(mode="json", exclude={"ssh_host"}, exclude_unset=True)
        arguments = [command, "--cluster", self._send(yaml.safe_dump(site).encode()), *words]
        script = [f"mkdir -m 700 {self.folder} || exit", f"trap 'rm -r {self.folder}' EXIT"]
        for name, content in self.files.contents.items():
            path = self.folder / name
            script.append(f"mkdir -p {shlex.quote(str(path.parent))}")
            script.append(f"echo {base64.b64encode(content).decode()} | base64 -d >{shlex.quote(str(path))}")
        python = cluster.ssh_python.removeprefix("~/")  # a session starts at home
        script.append(shlex.join([python, "-m", "pppo_megatron", *arguments]) + " </dev/null")
        # On standard input, the script is read by bash, whatever the user's login shell is.
        done = subprocess.run(["ssh", cluster.ssh_host, "bash", "-l"], input="\n".join(script).encode())
        if done.returncode:
            sys.exit(done.returncode)

    def _send_code(self, reference: str) -> str:
        """A reference to anything but a file on this machine is left for the cluster to resolve."""
        return f"{self.folder}/{self.files.add(reference)}" if is_loose_file(reference) else reference

    def _send(self, content: bytes) -> str:
        name = Path(str(len(self.files.contents)))
        self.files.contents[name] = content
        return str(self.folder / name)
