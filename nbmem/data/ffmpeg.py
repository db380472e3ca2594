"""Every call to ffmpeg, which reads video and the audio that libsndfile does not.

A stream is named as ffmpeg's `-map` names it: "0:a:0" is a file's first sound, and "0:V:0" its first moving picture.
"""

import re
import subprocess
from fractions import Fraction

from nbmem.data.examples import UnusableError

LONGEST_S = 24 * 3600
_DISCARDED = 0x4  # The flag of a packet that is decoded but never shown.
_NO_TIME = -(2**63)
# A line of the framecrc format: stream, decoding time, time shown, duration, size, checksum, and perhaps flags.
_PACKET = re.compile(r"^0, *\S+, *(\S+), *(\d+), *\d+, 0x\w+(?:, F=0x(\w+))?", re.MULTILINE)


def _call(file: str, input_options: list[str], output_options: list[str]) -> subprocess.CompletedProcess[bytes]:
    from imageio_ffmpeg import get_ffmpeg_exe

    # The whitelist stops a playlist that poses as a media file from reaching the network.
    source = ["-protocol_whitelist", "file", "-i", f"file:{file}"]
    return subprocess.run([get_ffmpeg_exe(), "-nostdin", *input_options, *source, *output_options], capture_output=True)


def streams(file: str, kind: str) -> list[str]:
    """Return how ffmpeg describes each of a file's streams of one kind, "Audio" or "Video"."""
    report = _call(file, [], []).stderr.decode(errors="replace")
    return re.findall(f"Stream #0.*?: {kind}: (.*)", report)


def run(file: str, *output: str, start_s: float = 0.0, to: str = "-") -> bytes:
    """Run ffmpeg on a file with these output options. Return the output, which is empty if `to` names a file."""
    input_options = ["-v", "error"]
    if start_s > 0:
        input_options += ["-ss", f"{start_s:.6f}"]
    done = _call(file, input_options, [*output, to])
    if done.returncode and b"matches no streams" in done.stderr:
        raise UnusableError(file, "has no sound" if "0:a:0" in output else "has no picture")
    if done.returncode or re.search(b"partial file|ended prematurely", done.stderr):
        raise UnusableError(file, "is damaged, incomplete or in an unknown format")
    return done.stdout


def timeline(file: str, stream: str, *, decode: bool = False) -> list[tuple[float, float]]:
    """Return when each frame of a stream starts and ends, in seconds.

    A header may claim any length, so this goes through the packets. It only decodes them on request, or where they
    carry no times.
    """
    codec = ["-fps_mode", "passthrough"] if decode else ["-c", "copy"]
    report = run(file, "-map", stream, *codec, "-t", str(LONGEST_S + 60), "-f", "framecrc").decode()
    packets = _PACKET.findall(report)
    if not decode and any(int(start) == _NO_TIME for start, _, _ in packets):
        return timeline(file, stream, decode=True)
    time_base = re.search(r"#tb 0: (\S+)", report)
    tick_s = float(Fraction(time_base[1])) if time_base else 0.0
    shown = [(int(start), int(ticks)) for start, ticks, flags in packets if not int(flags or "0", 16) & _DISCARDED]
    return [(start * tick_s, (start + ticks) * tick_s) for start, ticks in sorted(shown)]


def check_duration(file: str, duration_s: float) -> None:
    """Raise if a file is longer than the limit."""
    if duration_s > LONGEST_S:
        raise UnusableError(file, f"is longer than the limit of {LONGEST_S // 3600} hours")
