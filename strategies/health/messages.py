"""Puts errors and signatures into words."""

import os

VARIABLE_CREATION = "the creation of variables"
FROM_THREAD = " from thread "


def mismatch_message(sides: dict[int, str]) -> str:
    alike = len(os.path.commonprefix(list(sides.values())))
    lines = "".join(f"\n  worker {w}: {excerpt(sides[w], alike)}" for w in sorted(sides))
    if any(signature.startswith(VARIABLE_CREATION) for signature in sides.values()):
        return (
            f"The workers build different models, or build them at different points:{lines}\nEvery "
            "worker must create the same variables in the strategy's scope, in one order."
        )
    if any(FROM_THREAD in signature for signature in sides.values()):
        return (
            f"The workers are in different collectives:{lines}\nEvery worker must run the same "
            "collectives in the same order, and each from the same thread. Run them all from one."
        )
    return (
        f"The workers are in different collectives:{lines}\nEvery worker must run the same "
        "collectives, with the same shapes and dtypes, in the same order."
    )


def excerpt(signature: str, position: int) -> str:
    """Returns the start of a long signature, and the part around `position`."""
    start = position - 60 if position > 160 else 0
    head = f"{signature[:60]} ... " if start else ""
    return head + signature[start : start + 240] + (" ..." if len(signature) > start + 240 else "")


def printable(text: str) -> str:
    """Escapes what UTF-8 cannot hold, such as the odd bytes of a file name."""
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> str:
    """Returns an error's class and text. It never raises, as the peers must hear of the error."""
    try:
        text = printable(str(error)).strip()
    except Exception:
        text = ""
    if len(text) > 2000:  # TensorFlow's errors put the reason after a long traceback.
        text = f"{text[:300]} ... {text[-1500:]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
