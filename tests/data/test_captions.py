"""The lines of a caption file, and the trigger word."""

import textwrap

import pytest
from PIL import Image

from nbmem.data.images import read_captioned
from nbmem.data.source import DataSource
from nbmem.errors import InputError

PROSE = (
    "A photograph of a small brown dog that sits on a wooden bench beside the river. Warm light falls across its coat "
    "from the left, and tall reeds stand behind the bench under a pale evening sky."
)
UNCLEAR = "portrait photo showing an elderly fisherman mending green\nnets aboard his weathered boat"


@pytest.fixture
def read(tmp_path):
    def write_and_read(*texts, is_legacy=False, **options):
        for index, text in enumerate(texts):
            Image.new("RGB", (8, 8)).save(tmp_path / f"{index}.png")
            (tmp_path / f"{index}.txt").write_text(text, "utf-8")
        listing = read_captioned(DataSource(str(tmp_path), is_legacy=is_legacy), **options)
        return [list(picture.texts) for picture in listing.examples]

    return write_and_read


def test_a_caption_stays_one_at_any_width(read):
    for width in range(40, 121):
        assert read(textwrap.fill(PROSE, width)) == [[PROSE]], width


def test_a_wrap_that_falls_on_a_full_stop_is_told_by_the_other_files(read):
    caption = "A brown dog sits on a wooden bench by the river in autumn. Two reeds frame it."
    assert read(*[textwrap.fill(PROSE, 60)] * 4, textwrap.fill(caption, 60))[-1] == [caption]


@pytest.mark.parametrize(
    ("written", "caption"),
    [
        ("barn, red,\noutdoors", "barn, red, outdoors"),
        ("a red barn standing\nin a snowy field", "a red barn standing in a snowy field"),
        ("a dog sitting on\nthe stairs", "a dog sitting on the stairs"),
        ("Eine rote Scheune steht\nallein im Schnee.", "Eine rote Scheune steht allein im Schnee."),
        ("a dog on a\nbench", "a dog on a bench"),
        ("A dog sits on a bench.\nIt looks at the river.", "A dog sits on a bench. It looks at the river."),
        (
            "a picture that shows the bench of a well-\nknown park",
            "a picture that shows the bench of a well-known park",
        ),
        ("一只棕色的小狗坐在河边的木制长椅上看着远\n处的夕阳。", "一只棕色的小狗坐在河边的木制长椅上看着远处的夕阳。"),
    ],
)
def test_a_line_that_goes_on_is_joined(read, written, caption):
    assert read(written) == [[caption]]


@pytest.mark.parametrize(
    "lines",
    [
        ["a barn in snow", "near the river there is a farm building"],
        ["on the beach", "in the park"],
        ["a man with a hat on", "a man outdoors"],
        ["a dog", "a brown dog on a bench", "pet photo"],
        ["a photo of a brown dog that sits on a bench by the river", "a dog outdoors"],
        ["a small brown dog sits on a wooden bench beside the river", "a terrier rests outdoors in the late afternoon"],
        ["A brown dog sits on a wooden bench by the river.", "The small dog is resting on a bench."],
        ["A brown dog sits on a wooden bench by the river.", "Two reeds frame a terrier."],
        ["dog, bench, river, outdoors, no humans, sunset, sitting", "A brown dog sits on a bench by the river."],
    ],
)
def test_alternatives_stay_alternatives(read, lines):
    assert read("\n".join(lines)) == [lines]


def test_an_unclear_break_goes_as_the_others_do_or_is_a_question(read):
    with pytest.raises(InputError) as raised:
        read(UNCLEAR)
    assert (raised.value.setting, list(raised.value.choices)) == ("caption_lines", ["one", "alternatives"])
    assert read(UNCLEAR, caption_lines="one") == [[UNCLEAR.replace("\n", " ")]]
    assert read(UNCLEAR, caption_lines="alternatives") == [UNCLEAR.split("\n")]
    assert read(UNCLEAR, textwrap.fill(PROSE, 60))[0] == [UNCLEAR.replace("\n", " ")]
    assert read(UNCLEAR, "a dog\npet photo")[0] == UNCLEAR.split("\n")


def test_paragraphs_are_not_taken_for_alternatives_unasked(read):
    with pytest.raises(InputError, match="caption_lines"):
        read(f"{PROSE}\n\nA heron waits in the shallows.")


def test_a_trigger_is_a_word(read):
    captions = read("a shelf with two masks", "sks, asleep", "一只sks狗", "a [trigger]s toy", trigger="sks")
    assert captions == [["sks a shelf with two masks"], ["sks, asleep"], ["一只sks狗"], ["a skss toy"]]


def test_a_run_of_the_first_release_keeps_its_captions(read):
    lines = textwrap.wrap(PROSE, 60)
    assert read("\n".join(lines), is_legacy=True) == [lines]
    assert read("two masks", trigger="sks", is_legacy=True) == [["two masks"]]
