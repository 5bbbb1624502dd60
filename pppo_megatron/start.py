"""Where a run starts: afresh, from another run's model, or from its own last checkpoint.

A resume is held against what that checkpoint recorded. It may change how the work is done and, on purpose, how the run
is tuned. It may not change what the run is: its model, questions, reward or method.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from pppo_megatron.config import Config
from pppo_megatron.data.settings import as_in_format_1
from pppo_megatron.errors import InputError
from pppo_megatron.inputs import Inputs, read_inputs
from pppo_megatron.methods.prefix import Schedule
from pppo_megatron.model.fingerprint import weights_fingerprint
from pppo_megatron.model.source import model_folder, open_model, read_config
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.training import changes
from pppo_megatron.training.checkpoints import MANIFEST, Change, Progress, read_manifest
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.provenance import Provenance, Sources, describe_code

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    config: Config
    """The run's settings. Those of a run that began in format 1 read its data as it was read then."""
    inputs: Inputs
    progress: Progress
    provenance: Provenance
    checkpoint: Path | None = None
    """The one that is resumed."""
    reference: Path | None = None
    """The model that the run began with, if the method needs it."""
    keeps_reference: bool = False
    """The reference lies in another run's folder, which may not last, so this run saves a copy."""


def find_start(config: Config, ranks: int, grader: Grader | None = None) -> Start:
    """Read and check all of a run's inputs. Nothing is written in `output_dir`.

    With no `grader`, as for a launch, the checks that need the columns of a user's verifier are left to the run.
    """
    folder = RunFolder(config.output_dir)
    if folder.format() is None:
        if taken := [path.name for path in folder.outputs if path.exists()]:
            raise InputError(
                f"output_dir {folder.path} is no pppo run, and its {taken[0]} would be overwritten"
            )
    elif checkpoint := folder.latest_checkpoint():
        return _resume(config, folder, checkpoint, ranks, grader)
    else:
        _check_nothing_is_lost(config, folder)
    return _begin(config, ranks, grader)


def _begin(config: Config, ranks: int, grader: Grader | None) -> Start:
    inputs = read_inputs(config, ranks, grader)
    position = _position_of_its_run(inputs.model_folder)
    if position:
        log.info("going on in the order of questions from where the run of %s stood", config.model.path)
    method = config.algorithm.method
    progress = Progress(
        data=inputs.prompts_digest(),
        schedule=Schedule(method.etas[0]),
        position=position or 0,
        unfinished_line={},
    )
    provenance = _provenance(config, inputs, _fingerprint(inputs.model_folder))
    start = Start(config, inputs, progress, provenance)
    if method.needs_reference:
        return replace(start, reference=inputs.model_folder, keeps_reference=position is not None)
    return start


def _position_of_its_run(model: Path) -> int | None:
    """How many questions the run that made this model had drawn; None if no run made it."""
    if made := Provenance.read(model):
        return made.position
    if (model / MANIFEST).exists() and (progress := read_manifest(model).progress):  # format 1
        return progress.position
    return None


def _check_nothing_is_lost(config: Config, folder: RunFolder) -> None:
    """A run that was stopped before its first checkpoint starts again."""
    before, lines = folder.read_settings(), folder.read_metrics()
    logged = max((line["step"] for line in lines), default=0)
    validated = [line["step"] for line in lines if "validation_accuracy" in line]
    # Format 1 exported the untrained model as its first best.
    best_is_untrained = folder.format() == 1 and validated == [0]
    best_is_the_model = Path(config.model.path).expanduser().resolve() == folder.best.resolve()
    has_best = folder.best.exists() and (best_is_the_model or not best_is_untrained)
    if has_best or folder.final.exists() or logged > before.checkpoint.every:
        raise InputError(
            f"the run in output_dir {folder.path} has lost its checkpoints, and starting again would "
            "overwrite its results; choose another output_dir"
        )
    if logged:
        if folder.format() == 1:
            before, config = _in_format_1(before), _in_format_1(config)
        _deliberate_changes(before, config, folder, compared_by_content=())


def _resume(config: Config, folder: RunFolder, checkpoint: Path, ranks: int, grader: Grader | None) -> Start:
    progress = read_manifest(checkpoint).progress
    if progress is None:
        raise InputError(f"{checkpoint} holds only weights, so no run can resume from it; move it away")
    if progress.step > config.steps:
        raise InputError(
            f"steps={config.steps}, but the run in {folder.path} has already done {progress.step}"
        )
    recorded = Provenance.read(checkpoint)
    before = recorded.config if recorded else folder.read_settings()
    began_in_format_1 = recorded is None or recorded.began_in_format_1
    if began_in_format_1:
        before, config = _in_format_1(before), _in_format_1(config)
    by_content = changes.PATHS if recorded else ("data.train",)
    changed = _deliberate_changes(before, config, folder, by_content)
    if recorded:
        changed |= _changed_code(recorded.sources, before, config, folder)

    inputs = read_inputs(config, ranks, grader, model=checkpoint)
    if grader or not config.grading.user_verifier:
        _check_data(inputs, progress, recorded, config, folder, code_changed="grading.verifier" in changed)
    began_with, reference = _first_model(config, before, recorded, folder, checkpoint)
    for key, (old, new) in changed.items():
        log.warning("from step %d on, %s is %r in place of %r", progress.step + 1, key, new, old)
        progress.changes.append(Change(step=progress.step + 1, key=key, before=old, after=new))
    provenance = _provenance(config, inputs, began_with, began_in_format_1)
    return Start(config, inputs, progress, provenance, checkpoint, reference)


def _deliberate_changes(
    before: Config, now: Config, folder: RunFolder, compared_by_content: tuple[str, ...]
) -> dict[str, tuple]:
    """The tunable settings that differ. Any other difference is refused, and so is one that looks like a slip."""
    changed = changes.differences(before, now)
    for key in compared_by_content:
        changed.pop(key, None)
    fixed = []
    for key, (old, new) in changed.items():
        if not changes.is_tunable(key):
            fixed.append(f"{key} was {old!r} and is now {new!r}")
    if fixed:
        raise InputError(
            f"output_dir {folder.path} holds a run with other settings: {'; '.join(fixed)}. "
            "Change them back to resume it, or choose another output_dir"
        )
    for key, (old, new) in changed.items():
        if key in before.overridden and key not in now.overridden:
            raise InputError(
                f"the run in {folder.path} was given {key}={old}, and the recipe has {new}. "
                "Give the key again, with either value"
            )
    return changed


def _changed_code(recorded: Sources, before: Config, now: Config, folder: RunFolder) -> dict[str, tuple]:
    code, changed = describe_code(now), {}
    if recorded.method != code["method"]:
        changed["algorithm.name"] = (recorded.method, code["method"])
    if recorded.verifier != code["verifier"]:
        changed["grading.verifier"] = (recorded.verifier, code["verifier"])
    for key, (old, new) in changed.items():
        same_built_in_reward = (
            before.grading.verifier == now.grading.verifier and not now.grading.user_verifier
        )
        if key == "grading.verifier" and same_built_in_reward:  # a later release's rules
            continue
        if not now.accept_changed_code:
            raise InputError(
                f"the run in {folder.path} was trained with {key} {old}, and this is {new}. Put that back, "
                "choose another output_dir, or go on with it by giving accept_changed_code=true"
            )
    return changed


def _check_data(
    inputs: Inputs,
    progress: Progress,
    recorded: Provenance | None,
    config: Config,
    folder: RunFolder,
    code_changed: bool,
) -> None:
    if progress.data != inputs.prompts_digest():
        keys = "data.train or validation.data" if config.validation.data else "data.train"
        raise InputError(f"{keys} no longer gives the prompts that the run in {folder.path} began with")
    if recorded is None or not config.grading.user_verifier:
        return
    if code_changed:  # an edited verifier may read other columns
        return
    if recorded.sources.columns != inputs.columns_digest():
        raise InputError(
            f"data.train no longer gives the verifier the cells that the run in {folder.path} had"
        )


def _first_model(
    config: Config, before: Config, recorded: Provenance | None, folder: RunFolder, checkpoint: Path
) -> tuple[str, Path | None]:
    """The fingerprint of the weights that the run began with, and their folder if the method needs them.

    The checkpoint holds all else, so `model.path` may be gone. A format 1 checkpoint can only trust it.
    """
    needed = config.algorithm.method.needs_reference
    recorded_weights = recorded.sources.weights if recorded else ""  # format 1 recorded none
    if recorded and folder.reference.exists():
        reference = folder.reference if needed else None
        return recorded_weights, reference
    same_path = "model.path" not in changes.differences(before, config)
    try:
        model = model_folder(config.model.path)
        weights = _fingerprint(model)
    except InputError:
        if needed or not same_path:
            raise
        return recorded_weights, None

    began_with = recorded_weights or weights
    if weights != began_with and (needed or not same_path):
        raise InputError(
            f"model.path={config.model.path} does not hold the weights that the run in {folder.path} began with; "
            "name those, or choose another output_dir"
        )
    saved_facts = open_model(str(checkpoint)).facts
    current_facts = open_model(str(model)).facts
    edited = [name for name, value in saved_facts.items() if value != current_facts.get(name)]
    if config.data.chat_template:  # which the checkpoint holds in place of the model's
        edited = [name for name in edited if name != "chat_template"]
    if weights != began_with:
        edited.append("weights")
    if edited:
        log.warning("model.path now has other %s; the run goes on with its checkpoint's", ", ".join(edited))
    reference = model if needed else None
    return began_with, reference


def _fingerprint(model: Path) -> str:
    return weights_fingerprint(model, read_config(model))


def _provenance(config: Config, inputs: Inputs, weights: str, began_in_format_1: bool = False) -> Provenance:
    sources = Sources(weights=weights, columns=inputs.columns_digest(), **describe_code(config))
    settings = config.model_dump(mode="json")
    return Provenance(
        step=0,
        position=0,
        settings=settings,
        sources=sources,
        working_directory=str(Path.cwd()),
        began_in_format_1=began_in_format_1,
    )


def _in_format_1(config: Config) -> Config:
    return config.model_copy(update={"data": as_in_format_1(config.data)})
