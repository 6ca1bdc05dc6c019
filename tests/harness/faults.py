"""What a failed call raises, and what it leaves in its output."""

import pytest

from harness.reference import bits


def fault(r, kind, call):
    """The error of a call, which on a GPU comes from the wait after it."""
    with pytest.raises(kind) as caught:
        call()
        r.sync()
    return caught.value


def is_poisoned(x):
    """Whether every bit of a buffer is set."""
    return (~bits(x.read()) == 0).all()
