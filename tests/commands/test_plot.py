from pathlib import Path
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import pytest

from llmhip._formats.run_log import read_log
from llmhip._use.plotting import draw
from tests.support.helpers import llmhip, train

LLM_C = """\
s:0 tel:5.3255
s:0 trl:5.2700 lr:0.000100 norm:30.50
s:1 trl:4.0600 lr:0.000050 norm:16.25
s:2 tel:4.5000
s:2 eval:0.2945
"""
LLM_C_CURVES = {
    "Loss": [{0: 5.27, 1: 4.06}, {0: 5.3255, 2: 4.5}],
    "HellaSwag accuracy": [{2: 0.2945}],
    "Learning rate": [{0: 1e-4, 1: 5e-5}],
    "Gradient norm": [{0: 30.5, 1: 16.25}],
}


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_with(log, name="run"):
    Path(name).mkdir(parents=True)
    Path(name, "main.log").write_bytes(log.encode())
    return Path(name)


def curves(*runs):
    figure = draw([read_log(run) for run in runs])
    return {axes.get_title(): [dict(line.get_xydata()) for line in axes.lines] for axes in figure.axes}


def test_a_run_of_the_trainer_is_drawn_as_it_was_reported(make, tmp_path):
    events = train(make("train_gpt2"), "-x", 4, "-v", 2, "-m", 1, "-s", 0, "-o", "run", cwd=tmp_path)
    drawn = curves(Path("run"))
    for title, key, rounding in [
        ("Loss", "loss", 1e-4),
        ("Learning rate", "lr", 1e-6),
        ("Gradient norm", "norm", 1e-2),
        ("Throughput, tokens/s", "tokens_per_second", 1),
    ]:
        reported = {event["step"] - 1: event[key] for event in events if event["event"] == "step"}
        assert drawn[title][0] == pytest.approx(reported, abs=rounding)
    reported = {event["step"]: event["loss"] for event in events if event["event"] == "val"}
    assert drawn["Loss"][1:] == [pytest.approx(each, abs=1e-4) for each in (reported, {4: reported[4]})]

    llmhip("plot", "run")
    pixels = matplotlib.image.imread("plot.png")
    assert np.ptp(pixels[..., :3], axis=-1).astype(bool).sum() > 1000  # in colour, as only curves are


def test_the_star_is_at_the_step_that_was_kept(make, tmp_path):
    job = ["-x", 8, "-v", 1, "-s", 0, "-l", 3, "-u", 8, "-b", 1, "-t", 8]  # whose rate soon does harm
    events = train(make("train_gpt2"), *job, "-m", 1, "--keep-best", "-o", "best", cwd=tmp_path)
    loss, step = min(
        (each["loss"], each["step"]) for each in events if each["event"] == "val" and each["step"]
    )
    assert step < 8
    assert curves(Path("best"))["Loss"][2] == {step: pytest.approx(loss, abs=1e-4)}
    train(make("train_gpt2"), *job, "-m", 0, "-o", "last", cwd=tmp_path)
    training, star = curves(Path("last"))["Loss"]
    assert star == {8: training[7]}


@pytest.mark.parametrize(
    "log",
    [LLM_C, LLM_C.replace("\n", " ts:1718000000\n"), "\ufeff" + LLM_C.replace("\n", " \r\n\r\n").strip()],
    ids=["llm.c", "its AMD fork", "saved on Windows"],
)
def test_the_logs_of_llm_c_are_drawn(log):
    assert curves(run_with(log) / "main.log") == LLM_C_CURVES


def test_each_run_is_drawn_in_the_panels_that_it_has_values_for():
    from_pytorch = run_with("s:0 tel:5.325523\ns:0 trl:5.270009\n", "torch")
    ours = run_with("s:0 trl:5.0000 lr:1e-05 norm:2.00 tok/s:20746\n", "ours")
    assert curves(from_pytorch, ours) == {
        "Loss": [{0: 5.270009}, {0: 5}, {0: 5.325523}],
        "Learning rate": [{0: 1e-5}],
        "Gradient norm": [{0: 2}],
        "Throughput, tokens/s": [{0: 20746}],
    }


def test_a_resume_replaces_the_steps_that_were_lost():
    before = "s:0 tel:9\ns:0 trl:9\ns:1 trl:8\ns:2 trl:7\ns:3 tel:6\ns:3 trl:6\n"
    assert curves(run_with(before + "s:1 trl:5\ns:2 trl:4\n")) == {"Loss": [{0: 9, 1: 5, 2: 4}, {0: 9}]}


def test_a_long_run_also_gets_a_mean_that_neither_lags_nor_spreads_a_gap():
    losses = [9 - step / 100 + 0.5 * (-1) ** step for step in range(400)]
    lines = [f"s:{step} trl:{'-nan' if step == 300 else loss}\n" for step, loss in enumerate(losses)]
    raw, mean = curves(run_with("".join(lines)))["Loss"]
    assert raw[100] == losses[100]
    assert mean[100] == pytest.approx(np.mean(losses[96:105]))
    assert [step for step in mean if np.isnan(mean[step])] == [300]


def test_names_stay_text_and_tell_runs_apart():
    runs = [run_with(LLM_C, name) for name in ("a/$x^$ <b>", "b/run\x1b[2J")]
    llmhip("plot", *runs, "-o", "out/runs.SVG")
    texts = set(ElementTree.parse("out/runs.SVG").getroot().itertext())
    assert {"a/$x^$ <b>", "b/run\\x1b[2J", *LLM_C_CURVES} <= texts


def test_a_diverged_run_and_a_line_cut_by_a_crash_are_drawn():
    run = run_with("s:0 trl:nan lr:0.000000 norm:inf\ns:1 trl:4.s:0 tel:5.0\n")
    assert "left out line 2" in llmhip("plot", run)
    assert Path("plot.png").exists()


def test_what_cannot_be_drawn_is_named():
    Path("empty").mkdir()
    assert "empty/main.log: No such file" in llmhip("plot", "empty", status=1)
    assert "new/main.log: has not logged a step" in llmhip("plot", run_with("", "new"), status=1)
    assert "notes/main.log: has no line" in llmhip("plot", run_with("notes\n", "notes"), status=1)
    assert not Path("plot.png").exists()


def test_letters_that_the_font_lacks_get_a_note_and_no_warning(recwarn):
    run = run_with(LLM_C, "日本語")
    assert "An SVG keeps them" in llmhip("plot", run)
    assert llmhip("plot", run, "-o", "plot.svg") == "plot.svg\n"
    assert not recwarn
