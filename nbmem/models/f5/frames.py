"""The mel spectrogram's settings, and how many frames a clip has. Nothing here imports torch."""

from nbmem.data.clips import Clip

SAMPLE_RATE = 24_000
FFT_SAMPLES = 1024
HOP_SAMPLES = 256
MEL_BINS = 100
FRAMES_PER_S = SAMPLE_RATE / HOP_SAMPLES
SHORTEST_S = 0.3
LONGEST_S = 30


def frame_count(duration_s: float) -> int:
    """Return the number of mel frames in a duration. Frames are centred, so there is one more than there are hops."""
    return round(duration_s * SAMPLE_RATE) // HOP_SAMPLES + 1


def longest_frames(batch_frames: int) -> int:
    """Return the frames of the longest clip that a run with this budget takes."""
    return min(frame_count(LONGEST_S), batch_frames)


def length_fault(clip: Clip, batch_frames: int) -> str | None:
    """Return why the clip is too short or too long, if it is."""
    if not SHORTEST_S <= clip.duration_s <= LONGEST_S:
        return f"is not between {SHORTEST_S} and {LONGEST_S} s long"
    frames = frame_count(clip.duration_s)
    if frames > batch_frames:
        return f"has {frames} frames, more than `batch_frames={batch_frames}`"
    return None
