"""Prints docs/settings.md from the settings' own declarations: `python tools/settings_page.py > docs/settings.md`."""

import json
from itertools import groupby

from pppo_megatron.config import Config
from pppo_megatron.methods.loading import BUILT_IN
from pppo_megatron.parsing import fields

INTRODUCTION = """\
# Settings

A recipe is a YAML file that sets `model.path`, `data.train` and `output_dir`, and anything else that should differ from
the defaults. `configs/` holds the shipped ones, which are called by name. Overrides follow the recipe:

```sh
pppo train qwen3-4b optimizer.lr=2e-6 "optimizer.betas=[0.9, 0.95]" validation.top_k=null
```

`extends: RECIPE` starts a recipe from a shipped one, or from a file whose path starts at the recipe's own folder.
All other relative paths start at the current folder.
An unknown key or a value out of range is refused with exit status 2.
[Checkpoints](checkpoints.md#resuming) lists what may change when a run is resumed, and [evaluation](evaluation.md) the
settings of `pppo eval` and `pppo probe`. `python tools/settings_page.py` prints this page.
"""


def page() -> str:
    def section(entry: tuple) -> str:
        return entry[0].partition(".")[0] if "." in entry[0] else ""

    settings = dict(fields(Config))
    for method in reversed(BUILT_IN.values()):  # each adds the keys that only it has
        for key, field in fields(method.Settings, "algorithm."):
            settings.setdefault(key, field)

    lines = [INTRODUCTION]
    for name, entries in groupby(sorted(settings.items(), key=section), section):
        lines += [
            f"## {f'`{name}`' if name else 'The run'}\n",
            "| key | default | meaning |",
            "| --- | --- | --- |",
        ]
        for key, field in entries:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            lines.append(f"| `{key}` | {default} | {' '.join(field.description.split())} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
