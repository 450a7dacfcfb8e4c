"""Whether to take an engine's layers at all, and the line that says what was taken."""

import collections
import os
import re
from collections.abc import Iterable

from .._errors import InvalidArgumentError

SWITCH = "FERROGEMM_ENGINES"
_MODES = {"": "on", "1": "on", "on": "on", "0": "off", "off": "off", "force": "force"}
# The H20 is a Hopper card too, but with a sixth of the math.
_MEASURED_CARDS = re.compile(r"H[12]00\b")


def mode() -> str:
    value = os.environ.get(SWITCH, "")
    if value.strip().lower() not in _MODES:
        raise InvalidArgumentError(f"{SWITCH} is {value!r}, but must be on, off or force")
    return _MODES[value.strip().lower()]


def why_not_on(card: str) -> str | None:
    if mode() == "off":
        return f"{SWITCH} is off"
    if mode() == "on" and not _MEASURED_CARDS.search(card):
        return f"it is known to be quicker only on an H100 or H200, and this is {card}; {SWITCH}=force overrides that"
    return None


def standing_aside(reason: str) -> str:
    return f"ferrogemm stands aside: {reason}"


def summary(layers: Iterable[tuple[str, str | None]]) -> str:
    """Each layer is its kind, and why it was left, or None."""
    counts = collections.Counter(layers)
    taken = [f"{count} x {kind}" for (kind, reason), count in counts.items() if reason is None]
    left = [f"{count} x {kind} ({reason})" for (kind, reason), count in counts.items() if reason is not None]
    return f"ferrogemm runs {', '.join(taken) or 'no layer'}; it leaves {', '.join(left) or 'none'}"
