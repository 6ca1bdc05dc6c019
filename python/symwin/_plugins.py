"""What the plugins for serving engines share: their switch, and the check of a version."""

import os
import re
from importlib import import_module

from symwin._errors import InvalidArgument, Unsupported


def is_on(variable: str, default: bool = False) -> bool:
    choice = os.environ.get(variable) or f"{default:d}"
    if choice not in ("0", "1"):
        raise InvalidArgument(f"{variable} is {choice!r}, and must be 0 or 1")
    return choice == "1"


def is_wanted(engine: str, oldest: tuple[int, int], newest: tuple[int, int]) -> bool:
    """Whether SYMWIN_<ENGINE> is 1. If so, the engine's version must be in the range."""
    variable = f"SYMWIN_{engine.upper()}"
    if not is_on(variable):
        return False
    # The engine's module knows its version, whatever the distribution that holds it is called.
    installed = import_module(engine.lower()).__version__
    if not oldest <= tuple(map(int, re.findall(r"\d+", installed)[:2])) <= newest:
        known = " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in (oldest, newest)))
        raise Unsupported(
            f"symwin works with {engine} {known}, and this is {installed}; "
            f"install that, or unset {variable}"
        )
    return True
