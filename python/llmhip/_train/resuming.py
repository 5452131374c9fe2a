"""What may change when a run that has trained goes on."""

from llmhip._base.errors import UserError
from llmhip._base.hub import HubName
from llmhip._base.terminal import as_word
from llmhip._formats.tensor_table import ALL_LINEAR
from llmhip._settings import Settings, Use, flag, names_for, overlay, stages
from llmhip._tasks import task_of
from llmhip._train import data, recipe
from llmhip._train.folder import RunFolder

_FIXED = names_for(Use.FIXED)


def require_same_run(run: RunFolder, saved: Settings, given: Settings, named: data.Identified) -> None:
    unsaid: Settings = {"lora": 0, "lora_alpha": float(saved.get("lora", 0)), "base_bits": 16}
    unsaid["lora_targets"] = ALL_LINEAR
    held_out = 0.1 if run.shards("val") else 0.0
    unsaid |= {"task": "text", "val_fraction": None if "val_data" in saved else held_out}
    before = data.READING | unsaid | saved
    if "init" in given and HubName.parse(saved["init"]).is_named_by(HubName.parse(given["init"])):
        before["init"] = given["init"]
    found = [
        _change(name, before.get(name), given[name], is_saved=name in saved)
        for name in _FIXED
        if name in given and before.get(name) != given[name]
    ]
    if "seq_len" in given and (misfit := task_of(saved).misfit(data.prepared(run), given["seq_len"])):
        found.append(misfit)
    if found := found or data.changes(run, overlay(saved, given), named):
        more = f"; and {len(found) - 5:,} more" if len(found) > 5 else ""
        raise UserError(
            f"{run.path}: already holds a run with other data or settings: {'; '.join(found[:5])}{more}.\n"
            f"  To resume it as it was:   llmhip train -o {as_word(run.path)}\n"
            f"  To start again:           choose another folder with -o\n"
            f"  To build on its model:    choose another folder, and add --init {as_word(run.path)}"
        )


def _change(name: str, before: object, now: object, is_saved: bool) -> str:
    """An option that was left out is not said to have had a value, unless that is news."""
    if before is None or not (before or is_saved):
        return f"{flag(name)} was not given and is now {now}"
    return f"{flag(name)} was {before}{'' if is_saved else ' by default'} and is now {now}"


def _require_whole_batches(run: RunFolder, settings: Settings) -> None:
    """For a --tokens-per-step that the run remembers, and that its user may never have typed."""
    tokens, batch = settings["tokens_per_step"], task_of(settings).batch_tokens(settings)
    if tokens > 0 and tokens % batch:
        raise UserError(
            f"{run.path}: accumulates gradients over {tokens:,} tokens a step, which is not a multiple of "
            f"the {batch:,} in the new batch. Give the batches in a step too, as in "
            f"--accumulate {max(round(tokens / batch), 1)}.",
            2,
        )


def resumed_settings(run: RunFolder, saved: Settings, given: Settings) -> Settings:
    """If any change what is learned, those that held so far become a stage."""
    settings = overlay(saved, {name: given[name] for name in given if name not in (*_FIXED, "earlier")})
    step = run.latest_step()
    past = stages.up_to([*stages.of(saved), stages.Stage(step, stages.staged(saved))], step) * (
        "steps" in saved
    )
    task = task_of(settings)
    if {"tokens_per_step", "batch_size", "seq_len"} <= settings.keys() and "tokens_per_step" not in given:
        _require_whole_batches(run, settings)
    recipe.settle_accumulation(task, settings, {})
    if settings.keys() & {"epochs", "warmup_ratio", "val_epochs"}:  # which alone need the shards read
        recipe.settle_steps(task, settings, task.size(run.shards("train")), past)
    if not past or not stages.changed(saved, settings):
        return settings
    usual = recipe.steps_between_checkpoints
    if "checkpoint_every" not in given and saved.get("checkpoint_every") == usual(saved["steps"]):
        settings["checkpoint_every"] = usual(settings["steps"])
    ends_at_zero = not settings.get("final_lr_fraction", 1) and settings.get("schedule") != "constant"
    if ends_at_zero and past[-1].values["steps"] <= step < settings["steps"]:
        raise UserError(
            f"{run.path}: its learning rate has fallen to 0, so more steps would teach it nothing. Add "
            f"--final-lr-fraction 0.1, or start another run with --init {as_word(run.path)}."
        )
    return settings | {"earlier": past}
