"""The plugins' entry points, with no engine installed."""

import importlib.metadata
import re
import sys
from types import SimpleNamespace

import pytest

import symwin


@pytest.mark.parametrize(
    ("group", "variable", "error"),
    [
        ("vllm.general_plugins", "SYMWIN_VLLM", symwin.Error),
        ("sglang.srt.plugins", "SYMWIN_SGLANG", SystemExit),
    ],
)
def test_a_plugin_does_nothing_unasked_and_refuses_what_it_does_not_know(
    monkeypatch, group, variable, error
):
    (entry,) = importlib.metadata.entry_points(group=group, name="symwin")
    monkeypatch.delenv(variable, raising=False)
    monkeypatch.delitem(sys.modules, engine := group.split(".")[0], raising=False)
    entry.load()()
    assert engine not in sys.modules
    monkeypatch.setenv(variable, "yes")
    with pytest.raises(error, match=f"{variable} is 'yes', and must be 0 or 1"):
        entry.load()()
    monkeypatch.setenv(variable, "1")
    for installed in "0.10.2+cpu", "2.0.0rc1", "dev":
        monkeypatch.setitem(sys.modules, engine, SimpleNamespace(__version__=installed))
        with pytest.raises(error, match=re.escape(f"and this is {installed};")):
            entry.load()()
