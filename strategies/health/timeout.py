"""The one timeout that bounds every wait."""

import math
import os

DEFAULT_SECONDS = 600.0
WARN_AFTER_SECONDS = 60.0


def resolve_timeout(timeout: float | None = None, from_options: float | None = None) -> float:
    """Returns the first that is set: the argument, the options, TFDIST_TIMEOUT, the default."""
    # CommunicationOptions uses 0 as well as None for "not set".
    choices = {
        "timeout": timeout,
        "CommunicationOptions.timeout_seconds": from_options or None,
        "TFDIST_TIMEOUT": os.environ.get("TFDIST_TIMEOUT", "").strip() or None,
    }
    for name, value in choices.items():
        if value is None:
            continue
        try:
            seconds = float(value)
        except (TypeError, ValueError):
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise ValueError(f"{name} must be a positive number of seconds, but is {value!r}.")
        return seconds
    return DEFAULT_SECONDS


def expiry_message(seconds: float, operation: str, absent: str) -> str:
    return (
        f"Timed out after {seconds:g} s in {operation}, waiting for {absent}. If that much delay "
        "is normal, raise the strategy's timeout= or TFDIST_TIMEOUT."
    )


def warning_message(seconds: float, operation: str, absent: str) -> str:
    return f"Has waited {seconds:.0f} s in {operation} for {absent}."
