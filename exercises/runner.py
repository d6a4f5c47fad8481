"""The command line of steering.py: run the checks, report each result, then steer GPT-2."""

import argparse
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from exercises import checks, demo

PASS = "pass"
NOT_STARTED = "not started"


def run_check(name: str, function: Callable) -> str:
    """Return PASS, NOT_STARTED, or a description of what is wrong with `function`."""
    try:
        checks.CHECKS[name](function)
    except NotImplementedError:
        return NOT_STARTED
    except checks.CheckError as error:
        return f"FAIL: {error}"
    except Exception as error:
        return f"FAIL: {describe_exception(error, function)}"
    return PASS


def describe_exception(error: Exception, function: Callable) -> str:
    """The exception, and the innermost line of its traceback in the file of `function`."""
    description = f"raised {type(error).__name__}: {error}"
    filename = inspect.unwrap(function).__code__.co_filename
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == filename:
            return f"{description}\nat line {frame.lineno}: {frame.line}"
    return description


def run_exercises(submission: Any, argv: list[str]) -> int:
    """Check the functions of the module `submission`. Return 0 if they pass, and otherwise 1."""
    names = dict(enumerate(checks.CHECKS, start=1))
    parser = argparse.ArgumentParser(
        description="Check your answers. If all pass, steer a sentence on GPT-2 with them."
    )
    parser.add_argument("number", nargs="?", type=int, choices=names, help="check one exercise")
    number = parser.parse_args(argv).number
    selected = names if number is None else {number: names[number]}

    pass_count = 0
    for index, name in selected.items():
        if hasattr(submission, name):
            result = run_check(name, getattr(submission, name))
        else:
            result = f"FAIL: the file defines no function named {name}"
        print(f"{index}. {name}: {result}".replace("\n", "\n   "), flush=True)
        if result == PASS:
            pass_count += 1

    if number is None:
        print(f"\n{pass_count} of {len(names)} pass.", flush=True)
    if pass_count == len(names):
        demo.steer_sentence(submission)
    return 0 if pass_count == len(selected) else 1
