from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nbmem.data import ffmpeg as decoder
from nbmem.data.source import DataSource
from nbmem.data.video import load_frames, read_clips_and_pictures, read_videos
from nbmem.errors import InputError


@pytest.fixture
def stills(tmp_path):
    """Thirty frames of an odd size, whose brightness is their number."""
    (tmp_path / "shot").mkdir()
    for index in range(30):
        Image.new("RGB", (65, 33), (8 * index,) * 3).save(tmp_path / f"shot/frame{index}.png")
    return tmp_path / "shot"


def numbers(path, frames=4, stride=3):
    windows = read_videos(str(path), frames=frames, stride=stride).examples
    loaded = [load_frames(window, frames, stride, 9, 15) for window in windows]
    assert all((window.shape, window.dtype) == ((frames, 9, 15, 3), np.uint8) for window in loaded)
    return [(window.mean(axis=(1, 2, 3)) / 8).round().tolist() for window in loaded]


WINDOWS = [[start, start + 3, start + 6, start + 9] for start in range(0, 21, 5)]
EVEN = ["-s", "64x32", "-pix_fmt", "yuv420p"]


def test_a_frame_folder_is_read_in_the_order_of_its_numbers(stills):
    (stills / "._frame1.png").touch()
    assert numbers(stills) == numbers(stills.parent) == WINDOWS


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("odd.mp4", []),
        ("keyframes.MOV", [*EVEN, "-g", 7]),
        ("uneven.mkv", ["-vf", "setpts=(N+N*N/10)/30/TB", "-fps_mode", "vfr"]),
        ("sound.webm", ["-f", "lavfi", "-i", "sine=d=2"]),
        ("old.avi", [*EVEN, "-c:v", "libx264"]),
        ("old.mpg", EVEN),
        ("loop.gif", ["-vf", "split[a][b];[a]palettegen[p];[b][p]paletteuse"]),
    ],
)
def test_each_window_of_a_video_has_exactly_its_frames(tmp_path, stills, ffmpeg, name, options):
    ffmpeg("-r", "30000/1001", "-i", stills / "frame%d.png", *options, tmp_path / name)
    assert numbers(tmp_path / name) == WINDOWS


def test_a_video_trimmed_without_encoding_starts_where_it_was_cut(tmp_path, stills, ffmpeg):
    ffmpeg("-r", 10, "-i", stills / "frame%d.png", *EVEN, tmp_path / "whole.mp4")
    ffmpeg("-ss", 1.5, "-i", tmp_path / "whole.mp4", "-c", "copy", tmp_path / "cut.mp4")
    (tmp_path / "list.csv").write_text("video,start,end\n,s,s\nwhole.mp4,1.5,3\n")
    assert numbers(tmp_path / "cut.mp4") == numbers(tmp_path / "list.csv") == WINDOWS[3:]


def test_a_phone_video_is_upright(tmp_path, ffmpeg):
    halves = "color=red:64x32:d=0.2,drawbox=32:0:32:32:blue:fill"
    ffmpeg("-f", "lavfi", "-i", halves, tmp_path / "flat.mp4")
    ffmpeg("-display_rotation", -90, "-i", tmp_path / "flat.mp4", "-c", "copy", tmp_path / "phone.mp4")
    window = read_videos(str(tmp_path / "phone.mp4"), frames=2, stride=1).examples[0]
    assert (window.height, window.width, window.fps) == (64, 32, pytest.approx(25))
    assert load_frames(window, 2, 1, 32, 16)[0, [4, 28], 8].argmax(axis=1).tolist() == [0, 2]


def test_no_window_spans_a_bad_frame(stills):
    (stills / "frame10.png").write_text("lost")
    Image.new("RGB", (8, 8)).save(stills / "frame21.png")
    assert numbers(stills) == [[0, 3, 6, 9], [11, 14, 17, 20]]
    skipped = read_videos(str(stills), frames=4, stride=3).skipped
    assert [Path(skip.file).name for skip in skipped] == ["frame10.png", "frame21.png"]


def test_too_few_frames_and_a_broken_video(tmp_path, stills):
    (tmp_path / "broken.mp4").write_text("lost")
    with pytest.raises(
        InputError, match=r"broken.mp4 is damaged.*shot has too few frames: 30, where a window spans 49"
    ):
        read_videos(str(tmp_path), frames=25, stride=2)


@pytest.mark.parametrize("suffix", [".webp", ".png"])
def test_an_animation_is_a_video_and_no_frame_of_its_folder(stills, suffix):
    first, *rest = (Image.open(stills / f"frame{index}.png") for index in range(30))
    first.save(stills / f"loop{suffix}", save_all=True, append_images=rest, duration=50, lossless=True)
    assert numbers(stills) == WINDOWS + WINDOWS
    last = read_videos(str(stills), frames=4, stride=3).examples[-1]
    assert (last.start_s, last.duration_s, last.fps) == pytest.approx((1, 0.5, 20))


def test_masks_among_frames_are_no_frames(stills):
    Image.new("RGB", (65, 33), "white").save(stills / "frame3_mask.png")
    assert numbers(stills) == WINDOWS


def test_a_variable_rate_gives_each_window_its_own_and_none_that_jumps(tmp_path, stills, ffmpeg):
    times = "setpts='if(lt(N,15),N,60+2*N)/30/TB'"
    file = tmp_path / "phone.mp4"
    ffmpeg("-r", 30, "-i", stills / "frame%d.png", "-vf", times, "-fps_mode", "vfr", file)
    listing = read_videos(str(file), frames=4, stride=3)
    assert [window.fps for window in listing.examples] == pytest.approx([30, 30, 15, 15])
    assert numbers(file) == WINDOWS[:2] + WINDOWS[3:]
    assert "frame rate varies" in listing.notices[0]


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_hdr_has_the_colours_of_its_original(tmp_path, ffmpeg, transfer):
    colour = (200, 60, 40)
    Image.new("RGB", (32, 32), colour).save(tmp_path / ".sdr.png")
    linear = "format=gbrp,zscale=tin=bt709:pin=bt709:t=linear:p=bt709:npl=203,format=gbrpf32le"
    hdr = f"{linear},zscale=p=bt2020:t={transfer}:m=bt2020nc:r=tv:npl=203,format=yuv420p10le"
    ffmpeg("-loop", 1, "-i", tmp_path / ".sdr.png", "-frames:v", 2, "-vf", hdr, "-c:v", "ffv1", tmp_path / "hdr.mkv")
    listing = read_videos(str(tmp_path), frames=2, stride=1)
    assert load_frames(listing.examples[0], 2, 1, 8, 8)[1, 4, 4].tolist() == pytest.approx(colour, abs=6)
    assert "HDR" in listing.notices[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.avi", ["-c:v", "mpeg4", "-bf", 2]),
        ("a.avi", ["-c:v", "libx264", "-g", 90]),
        ("a.mpg", ["-g", 90]),
        ("a.wmv", []),
    ],
)
def test_a_late_window_of_an_old_container_is_sought_and_exact(tmp_path, ffmpeg, monkeypatch, name, options):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x32:d=40:r=25", *options, tmp_path / name)
    windows = read_videos(str(tmp_path), frames=4, stride=3).examples[-22::7]
    starts_s = []
    run = decoder.run

    def record_and_run(*arguments, start_s):
        starts_s.append(start_s)
        return run(*arguments, start_s=start_s)

    monkeypatch.setattr(decoder, "run", record_and_run)
    sought = [load_frames(window, 4, 3, 32, 64) for window in windows]
    assert min(starts_s) > 10
    monkeypatch.setattr("nbmem.data.frames.SEEK_LEADS_S", [99])
    assert np.array_equal(sought, [load_frames(window, 4, 3, 32, 64) for window in windows])


def test_a_folder_of_videos_follows_a_list_only_if_that_has_times(tmp_path, ffmpeg):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x32:d=3:r=10", tmp_path / "a.mp4")
    (tmp_path / "cuts.csv").write_text("video,caption\na.mp4,a test card\n")
    listing = read_videos(str(tmp_path), frames=10, stride=1)
    assert [window.start_s for window in listing.examples] == pytest.approx([0, 0.5, 1, 1.5, 2])
    assert listing.notices[0].startswith("cuts.csv: not followed")
    (tmp_path / "cuts.csv").write_text("video,start,end\na.mp4,1.45,2.45\n")
    assert [window.start_s for window in read_videos(str(tmp_path), frames=10, stride=1).examples] == [1.5]


@pytest.mark.parametrize(("fps", "count", "frames", "stride"), [(16, 33, 33, 1), (30, 33, 17, 2), (60, 129, 33, 4)])
def test_the_stride_can_follow_the_rate(tmp_path, ffmpeg, fps, count, frames, stride):
    ffmpeg("-f", "lavfi", "-i", f"testsrc2=s=64x32:r={fps}", "-frames:v", count, tmp_path / "a.mp4")
    [window] = read_clips_and_pictures(str(tmp_path), captions=False, frames=33, stride=None).examples
    assert (window.frames, window.stride) == (frames, stride)
    assert len(load_frames(window, frames, stride, 8, 8)) == frames
    stored = read_clips_and_pictures(DataSource(str(tmp_path), is_legacy=True), captions=False, frames=33, stride=None)
    assert {(window.frames, window.stride) for window in stored.examples} == {(33, 1)}
