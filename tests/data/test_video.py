from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nbmem.data.video import load_frames, read_videos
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
