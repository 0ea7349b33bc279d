"""Reads the numbers that job launchers leave in environment variables."""

from collections.abc import Mapping


def read_count(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    """Returns a variable's value as a whole number. Without a default, it must be set."""
    text = environ.get(name, "").strip()
    if not text and default is not None:
        return default
    if not text.isdecimal():
        found = f"is {text!r}" if text else "is not set"
        raise ValueError(
            f"Cannot tell which worker this is: {name} should be a whole number, but {found}. "
            "Pass on all of the job launcher's variables, or describe the cluster in TF_CONFIG."
        )
    return int(text)
