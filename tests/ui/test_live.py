import base64
import contextlib
import dataclasses
import io
import json
import math
import re
import time
from types import SimpleNamespace

import pytest
from PIL import Image, ImageColor

import nbmem
from nbmem import cli
from nbmem.api import launch
from nbmem.api.run import Samples
from nbmem.runs.folder import RunFolder, Sample
from nbmem.ui import plots
from nbmem.ui.controls import Still
from nbmem.ui.elements import COLOURS, rank_colour
from nbmem.ui.live import LiveView
from nbmem.ui.markup import metrics_table
from nbmem.ui.redrawing import Throttle
from nbmem.ui.trial import Trial
from nbmem.units import CATEGORIES, MIB, format_bytes, format_seconds
from tests.ui.screen import Screen, text_of


def made_up_steps(count):
    sizes = [dict.fromkeys(CATEGORIES, (1 + step % 7) * MIB) for step in range(count)]
    return [
        {"step": step, "loss": 1 / step, "breakdown": one, "peak_bytes": sum(one.values()), "host_bytes": 900 * MIB}
        for step, one in enumerate(sizes, 1)
    ]


def colours_in(markup):
    """Of all its plots."""
    found = re.findall('class="nbmem-plot"[^>]*image/png;base64,([^"]+)', markup)
    plots = [Image.open(io.BytesIO(base64.b64decode(one))).convert("RGB") for one in found]
    return {"#{:02x}{:02x}{:02x}".format(*rgb) for plot in plots for _, rgb in plot.getcolors(2**24)}


def test_a_finished_run_shows_its_metrics_samples_and_folder(tiny, train_here):
    run = train_here(tiny("whisper"))
    view = LiveView(run, run._sample, run._chat, still := Still())
    view.refresh()
    screen, summary = Screen(view.widget), text_of(still._html)
    took = format_seconds(run.history.elapsed_s)
    assert summary == screen.text("result") and f"Finished after 4 steps, in {took} {run.verdict}" in summary
    assert f"Word error rate {run.before['wer']:.1%} {run.after['wer']:.1%}" in summary and str(run.model) in summary
    assert format_bytes(run.peak_bytes) in summary and "Input Expected Base model Result" in summary
    assert "<audio" in still._html
    assert {COLOURS["weights"], COLOURS["optimizer"]} <= colours_in(still._html)
    assert [button.description for button in screen.buttons()] == ["Try the model", "Choose a file"]

    plots.save_plots(run.folder)
    for name in ("memory.png", "loss.png"):
        colours = {"#{:02x}{:02x}{:02x}".format(*rgb[:3]) for _, rgb in Image.open(run.folder / name).getcolors(2**24)}
        assert COLOURS["weights"] in colours

    estimate = dataclasses.replace(run.forecast, reasons=["<b>$x$"], recipe=run.recipe.replace(model="<i>"))
    markup = estimate._repr_html_()
    assert COLOURS["weights"] in colours_in(markup) and estimate.verdict in text_of(markup)
    assert "&lt;b&gt;$x$" in markup and "Forecast for &lt;i&gt;" in markup


def test_a_run_that_fails_before_its_plan_says_why(tmp_path):
    folder = RunFolder(tmp_path)
    with launch.begin(nbmem.Recipe(), folder):
        view = LiveView(run := nbmem.Run(tmp_path), run._sample, run._chat, still := Still(), in_panel=True)
        view.refresh()
        assert Screen(view.widget).text("progress").endswith(": Starting")
        folder.log("status", status="failed", error="No <b>room.")
    view.refresh()
    assert re.search("Failed after 0 steps, in .* s No <b>room.$", text_of(still._html))


def test_a_chat_sends_earlier_turns_only_if_asked_and_starts_anew_without_unloading(tmp_path):
    folder, sent = RunFolder(tmp_path), []
    run = SimpleNamespace(folder=tmp_path, recipe=nbmem.Recipe("smollm2-135m"))
    folder.plan.write_text(json.dumps({"chats": True, "reads_pictures": True}))
    at_once = SimpleNamespace(do=lambda job, _: job())
    trial = Trial(run, None, lambda messages: sent.append(messages) or "<i>Yes", at_once)
    screen = Screen(trial.widget)

    def say(text):
        screen.part("trial").value = text
        screen.part("enters").children[1].click()
        return [message["content"] for message in sent[-1]]

    assert (say("One"), say("Two")) == (["One"], ["Two"])
    assert screen.text("chat") == "You One The model <i>Yes You Two The model <i>Yes"
    trial._remembers.value = True
    assert say("Three") == ["One", "<i>Yes", "Two", "<i>Yes", "Three"]
    screen.press("New chat")
    Image.new("RGB", (8, 8)).save(picture := tmp_path / "receipt.png")
    with contextlib.chdir(tmp_path):
        screen.upload({"receipt.png": picture.read_bytes()})
    assert say("") == [[{"type": "image", "image": str(tmp_path / "uploads/inputs-1/receipt.png")}]]
    assert all(sent) and "<img" in screen.part("chat").value
    screen.press("Unload the model")
    assert sent[-1] == []

    turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user", "assistant")]
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    run.recipe = run.recipe.replace(data=chats)
    screen = Screen(Trial(run, None, lambda messages: sent.append(messages) or "Yes", at_once).widget)
    assert (say("One"), say("Two")) == (["One"], ["One", "Yes", "Two"])


def test_a_metric_that_is_yet_to_come_is_not_called_infinite():
    table = metrics_table({"Before": {"loss": None, "wer": 0.5}, "Now": {"loss": 2.0}})
    assert re.match(
        "Before Now Validation loss not finite 2 .* Word error rate 50.0% measured at the end", text_of(table)
    )


@pytest.mark.parametrize("draw", [plots.draw_memory, plots.draw_host, plots.draw_loss])
def test_a_drawing_does_not_grow_with_the_run(draw):
    chart, scores = plots.Chart(draw), [{}] * (draw is plots.draw_loss)
    drawings = [chart.html(made_up_steps(count), *scores, None) for count in (0, 1, 150, 2000, 20_000, 150)]
    assert max(map(len, drawings)) < 1.5 * len(drawings[2])
    assert len(drawings[-1]) == len(drawings[2])
    assert "currentColor" in drawings[2] and "<style" not in drawings[2]


def test_a_long_plot_keeps_the_worst_step_and_passes_over_a_loss_that_is_not_finite():
    steps = made_up_steps(2000)
    steps[1234] |= {"breakdown": dict.fromkeys(CATEGORIES, 100 * MIB), "peak_bytes": 400 * MIB, "loss": None}
    memory, loss = plots.Chart(plots.draw_memory), plots.Chart(plots.draw_loss)
    memory.html(steps, None)
    loss.html(steps, {0: {"loss": None}}, None)
    assert memory._axes.collections[-1].get_paths()[0].vertices[:, 1].max() == 400
    assert all(0 < value < 1 for value in loss._axes.lines[0].get_ydata())


@pytest.mark.parametrize("cost_s", [0.02, 0.3])
def test_a_throttle_holds_drawing_to_its_share(monkeypatch, cost_s):
    throttle, drawn = Throttle(core_share=0.02), []
    monkeypatch.setattr(time, "thread_time", lambda: cost_s * len(drawn))
    for tick in range(5000):
        monkeypatch.setattr(time, "monotonic", lambda tick=tick: tick / 5)
        throttle.draw(tick, lambda: drawn.append(1))
    assert cost_s * len(drawn) / 1000 == pytest.approx(0.02, rel=0.2)
    count = len(drawn)
    for _ in range(2):
        throttle.draw("the end", lambda: drawn.append(1), at_once=True)
    assert len(drawn) == count + 1


@pytest.mark.parametrize(("suffix", "tag"), [("png", "img"), ("gif", "img"), ("mp4", "video"), ("wav", "audio")])
def test_samples_are_embedded_and_their_text_stays_text(tmp_path, suffix, tag):
    (file := tmp_path / f"sample.{suffix}").write_bytes(b"content")
    samples = [Sample("<b>$x$ " * 100, file=str(file)), Sample("\udce9.wav", "<script>"), Sample("a", file="gone.png")]
    markup = Samples(samples)._repr_html_()
    assert base64.b64decode(re.search(rf'<{tag} [^>]*src="data:[^,]+,([^"]+)"', markup)[1]) == b"content"
    assert "<b>$x$" in text_of(markup) and "gone.png" in text_of(markup)
    assert b"<script>" not in markup.encode() and "mathjax_ignore" in markup


def test_runs_stand_side_by_side_with_the_settings_that_differ(tiny, train_here, tmp_path, capsys):
    recipe = tiny("language").replace(options={"sample_prompts": ["<b>$x$"], "sample_tokens": 2})
    slow = train_here(recipe, tmp_path / "<i>/run")
    fast = train_here(recipe.replace(lr=3e-3, options={"pack": True}, sample_share=0), tmp_path / "fast/run")
    assert cli.main(["compare", str(slow.folder), str(fast.folder), "--json"]) == 0
    values = json.loads(capsys.readouterr().out)
    assert (
        values["settings"]["lr"] == [1e-3, 3e-3] and "pack" in values["settings"] and "seed" not in values["settings"]
    )
    assert [run["latest"] for run in values["runs"]] == [slow.after, fast.after]

    comparison = nbmem.compare(slow, fast.folder)
    markup = comparison._repr_html_()
    for shown in (" ".join(repr(comparison).split()), text_of(markup)):
        assert "<i>/run fast/run" in shown and "lr 0.001 0.003" in shown and "<b>$x$" in shown
        assert f"latest {slow.after['loss']:.4g} {fast.after['loss']:.4g}" in shown and "do not compare" not in shown
    pictures = [Image.open(io.BytesIO(base64.b64decode(one))) for one in re.findall(r'png;base64,([^"]+)', markup)]
    charts = [picture.convert("RGB") for picture in pictures if picture.height > 100]
    assert len(charts) == 2  # Of the validation loss and of the training loss, each with both runs' colours.
    for chart in charts:
        colours = {colour for _, colour in chart.getcolors(chart.width * chart.height)}
        for wanted in (ImageColor.getrgb(rank_colour(index)) for index in range(2)):
            assert min(math.dist(wanted, colour) for colour in colours) < 20  # The picture has a small palette.

    with launch.begin(nbmem.Recipe(data="other"), RunFolder(tmp_path / "starting")):
        shown = text_of(nbmem.compare(slow, tmp_path / "starting")._repr_html_())
    assert "running at step 0" in shown and "do not compare" in shown
    with pytest.raises(nbmem.InputError, match="two or more different runs"):
        nbmem.compare(slow, slow.folder)
