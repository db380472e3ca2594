import pytest

from nbmem.ui.wording import in_panel_words


@pytest.mark.parametrize(
    ("message", "in_the_panel"),
    [
        ("Lower `batch_size`.", "Lower “Batch size”."),
        ("Use `precision=fp16-mixed`.", "Use “Precision” at fp16-mixed."),
        ("Raise `steps`, or use `force`.", "Raise “Steps”, or use “Start anyway”."),
        ("`nbmem resume runs/a` goes on.", "“Resume this run” goes on."),
    ],
)
def test_names_and_commands_become_labels_and_buttons(message, in_the_panel):
    assert in_panel_words(message) == in_the_panel


@pytest.mark.parametrize(
    "message", ["It takes 40 steps over the data.", "Lower lr=3 holds no clips.", "Run `pip install x`."]
)
def test_plain_words_and_paths_stay(message):
    assert in_panel_words(message) == message
