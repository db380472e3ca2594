"""Training over several sessions: when a run pauses for `session_hours`, and how many sessions it takes.

A pause is an ordinary stop. The run's length and its schedule stay, so the result is that of a run that never paused.
"""

import math

from nbmem.units import HOUR_S

# A session is over by this share of `session_hours`. The rest is a margin for a step or a copy that runs late.
USABLE_SHARE = 0.95


def is_over(session_hours: float, ready_to_leave_s: float) -> bool:
    """Return whether it is too late to have a checkpoint backed up this many seconds after the session's start."""
    return ready_to_leave_s > USABLE_SHARE * HOUR_S * session_hours


def count_sessions(session_hours: float, work_s: float, overhead_s: float, step_s: float) -> int:
    """Return how many sessions `work_s` of steps, checkpoints and validations take.

    `overhead_s` is what each session spends on getting the model and on its last backup. However short a session is,
    it takes one step, so that the run always moves on.
    """
    each_s = max(USABLE_SHARE * HOUR_S * session_hours - overhead_s, step_s)
    return max(1, math.ceil(work_s / each_s))
