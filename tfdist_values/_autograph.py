"""Keeps AutoGraph from rewriting this library as if it were the user's step."""

from tfdist_values import _tf


def exclude(*packages: str) -> None:
    """Makes AutoGraph call the functions of `packages` as they are written.

    Unlike `do_not_convert` this wraps nothing, so a call costs no more, and no function can be
    forgotten. Users' code, even in a subclass of ours, is converted as ever.
    """
    config = _tf.autograph_config
    config.CONVERSION_RULES = (*map(config.DoNotConvert, packages), *config.CONVERSION_RULES)
