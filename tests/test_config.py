import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from pppo_megatron.cli import main
from pppo_megatron.config import RECIPES, load_config
from pppo_megatron.data.settings import DataSettings, FormatSettings
from pppo_megatron.errors import InputError
from pppo_megatron.parsing import fields, load_settings
from pppo_megatron.section import Section

MINIMAL = "model:\n  path: m\ndata:\n  train: d\noutput_dir: o\n"


@pytest.fixture
def recipe(tmp_path):
    def write(text=MINIMAL, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return str(tmp_path / "recipe.yaml")

    return write


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_every_shipped_recipe_loads(name):
    assert Path(load_config(name).output_dir) == Path("runs") / name


def test_the_defaults_are_the_papers(recipe):
    config = load_config(recipe())
    algorithm, prefix = config.algorithm, config.algorithm.prefix
    assert (algorithm.outputs, algorithm.continuations, algorithm.clip_low, algorithm.clip_high) == (
        8,
        8,
        0.2,
        0.28,
    )
    assert (prefix.start, prefix.end, prefix.increment) == (0.15, 0.35, 0.05)
    assert (config.optimizer.lr, config.rollout.max_response_tokens, config.rollout.temperature) == (
        1e-6,
        10240,
        1,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_people_save_it(recipe, encoding):
    text = (
        MINIMAL.replace(": o", ": 007")
        + "optimizer:\n  lr: 1e-6 # é\nsteps: 010\nvalidation:\nalgorithm.outputs: 4\n"
    )
    config = load_config(recipe(text.replace("\n", "\r\n"), encoding))
    assert (config.optimizer.lr, config.steps, config.output_dir, config.algorithm.outputs) == (
        1e-6,
        10,
        "007",
        4,
    )


def test_overrides_arrive_intact(recipe):
    odd = "a b: 'c' #$d={e}"
    config = load_config(
        recipe(),
        [f"output_dir={odd}", "optimizer.betas=[0.8, 0.9]", "validation.top_k=null", "data.instruction="],
    )
    assert (config.output_dir, config.optimizer.betas) == (odd, (0.8, 0.9))
    assert (config.validation.top_k, config.data.instruction) == (None, "")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "did you mean optimizer.lr"),
        ("lr=1", "did you mean optimizer.lr"),
        ("algorithm.prefix=0.2", "did you mean algorithm.prefix.start"),
        ("algorithm.prefix.start=15", "for 15% write 0.15"),
        ("algorithm.prefix.end=0.1", "below start"),
        ("algorithm.updates=5", "does not divide"),
        ("algorithm.outputs=1", "algorithm.outputs=1"),
        ("optimizer.lr=nan", "finite"),
        ("steps=2.5", "steps=2.5"),
        ("model.dtype=fp16", "bfloat16"),
        ("steps", "key=value"),
    ],
)
def test_a_bad_setting_is_named(recipe, capsys, override, message):
    assert main(["train", recipe(), override]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("steps: 3", "model.path must be set"),
        (MINIMAL + "model:\n  dtype: float32", "model is given twice"),
        (MINIMAL + "\tsteps: 3", "line 6"),
        ("steps: " + "[" * 5000, "not valid YAML"),
        ("a: &a [x, x]\nsteps: [*a, *a]", "an alias may stand only for a single value"),
        (MINIMAL + "#" * 2**18, "over the limit of 256 KiB"),
        (MINIMAL + "optimizer:\n  lr:\xa01e-6", "optimizer is a section.*no-break space"),
        (MINIMAL + "steps:", "steps has no value"),
        (
            f"toy_task: &a {'x' * 120_000}\nevaluation.benchmarks: [{'*a,' * 40_000}]",
            "all of them for 256 KiB",
        ),
        (f"? {'x' * 100_000}\n:\n" + "".join(f" k{i}: 1\n" for i in range(9000)), "a key of over 200"),
        (MINIMAL + "data.template: {question}", "quote a text that starts with a brace"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
def test_a_bad_recipe_is_named(recipe, text, message):
    with pytest.raises(InputError, match=message):
        load_config(recipe(text))


def test_a_long_bad_value_gives_a_short_message(recipe):
    with pytest.raises(InputError) as refusal:
        load_config(recipe(MINIMAL + f"data.stop: [{'[x],' * 2000}]\nsteps: {'x' * 100_000}"))
    assert len(str(refusal.value)) < 2000


class Outer(Section):
    data: FormatSettings = FormatSettings()
    lr: float = 1.0
    folder: str = ""


def test_python_values_and_a_chosen_section_class():
    values = {
        "lr": 1e-5,
        "folder": Path("a/b"),
        "data": {"train": [Path("x.csv"), "y.csv"]},
        "data.stop": "\n",
    }
    loaded = load_settings(Outer, ["data.thinking=false"], values, sections={"data": DataSettings})
    assert (loaded.lr, loaded.folder) == (1e-5, "a/b")
    assert loaded.data == DataSettings(train=("x.csv", "y.csv"), stop=("\n",), thinking=False)
    assert "data.train" in dict(fields(Outer, sections={"data": DataSettings}))
    with pytest.raises(InputError, match=r"^data\.train must be set"):
        load_settings(Outer, sections={"data": DataSettings})
    with pytest.raises(InputError, match=r"unknown setting 'data\.train'"):
        load_settings(Outer, values=values)


def test_a_text_may_start_with_a_bracket():
    overrides = ["train=[a.csv, b.csv]", "system=[Rules] Be: brief", "chat_template=[INST] {{ messages }}"]
    loaded = load_settings(DataSettings, overrides)
    assert loaded.sources == ("a.csv", "b.csv")
    assert (loaded.system, loaded.chat_template) == ("[Rules] Be: brief", "[INST] {{ messages }}")
    assert load_settings(DataSettings, values=loaded.model_dump(mode="json")) == loaded


def test_settings_are_checked_without_importing_torch():
    script = "import sys; from pppo_megatron.cli import main; main(['train', 'quickstart', 'x=1']); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "pppo_megatron.config" in modules and "torch" not in modules


def test_the_settings_page_is_current():
    root = Path(__file__).parents[1]
    page = runpy.run_path(str(root / "tools/settings_page.py"))["page"]()
    assert (root / "docs/settings.md").read_text(encoding="utf-8") == page
