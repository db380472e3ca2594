import pytest

from nbmem.data.examples import Example
from nbmem.data.split import hold_out


def clips(count, folder="/data", speakers=0):
    return [Example(f"{folder}/{n}.wav", str(n), speaker=f"s{n % speakers}" if speakers else "") for n in range(count)]


@pytest.mark.parametrize(("count", "held"), [(2, 1), (3, 1), (7, 1), (8, 2), (20, 2), (800, 40), (10_000, 64)])
def test_a_small_share_is_held_out(count, held):
    training, validation = hold_out(clips(count))
    assert len(validation) == held
    assert sorted(training + validation, key=lambda clip: int(clip.text)) == clips(count)


def test_a_single_example_serves_as_both():
    assert hold_out(clips(1)) == (clips(1), clips(1))


def test_the_folders_location_changes_nothing():
    here, there = (hold_out(clips(200, folder))[1] for folder in ["/content/clips", "/home/ann/a/b"])
    assert [clip.text for clip in here] == [clip.text for clip in there]


@pytest.mark.parametrize(("speakers", "apart"), [(1, False), (2, False), (4, True), (50, True)])
def test_whole_speakers_where_there_are_enough(speakers, apart):
    training, validation = hold_out(clips(1000, speakers=speakers))
    assert {clip.speaker for clip in training}.isdisjoint(clip.speaker for clip in validation) == apart
    assert len(training) >= 750
    assert 25 <= len(validation) <= 64


def test_whole_recordings():
    training, validation = hold_out([Example(f"/a/{n % 3}.wav", start_s=n, duration_s=1) for n in range(90)])
    assert (len({clip.file for clip in training}), len({clip.file for clip in validation})) == (2, 1)
    assert (len(training), len(validation)) == (60, 30)


def test_the_windows_of_one_video_share_no_frame_across_the_split():
    training, held = hold_out([Example("/a/film.mp4", start_s=n, duration_s=2) for n in range(20)])
    assert (training[-1].start_s, [window.start_s for window in held]) == (16, [18, 19])


def test_a_file_that_is_listed_several_times_is_on_one_side():
    training, validation = hold_out([Example(f"/a/{n // 4}.png", str(n)) for n in range(8)])
    assert ({one.file for one in training}, {one.file for one in validation}) == ({"/a/0.png"}, {"/a/1.png"})
