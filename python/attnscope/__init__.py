"""Where does a language model's attention go over your data, and what changes it?

Each function runs the command of the same name. Its keyword arguments are that command's options, with
underscores for hyphens: `attnscope COMMAND --help` lists them.
"""

from .executable import AttnscopeError
from .result import Result, Sums, load
from .studies import classes, diff, evaluate, flows, heads, inspect, positions, scan

__all__ = [
    "AttnscopeError",
    "Result",
    "Sums",
    "classes",
    "diff",
    "evaluate",
    "flows",
    "heads",
    "inspect",
    "load",
    "positions",
    "scan",
]
