"""C that a newer Python's headers would compile into something that Python 3.11 cannot run.

csrc/python/objects.h explains both traps. tests/packages builds with such headers.
"""

import re
from pathlib import Path

CSRC = Path(__file__).parents[2] / "csrc"
SOURCES = {path.relative_to(CSRC).as_posix(): path.read_text() for path in CSRC.rglob("*.[ch]")}


def uses(pattern):
    return [(name, found) for name, text in SOURCES.items() for found in re.findall(pattern, text)]


def test_no_singleton_is_returned_without_a_reference():
    """Write `return Py_NewRef(Py_None)`."""
    assert uses(r"Py_RETURN_\w+|return Py_(?:None|True|False|NotImplemented|Ellipsis);") == []


def test_a_format_with_a_length_goes_to_a_function_that_takes_one():
    functions = {name for _, name in uses(r'(_?Py\w+)\((?:[^;"]|"\w*")*?"[^"\n]*[szyu]#')}
    assert functions == set(re.findall(r"#define (\w+) \w+_SizeT", SOURCES["python/objects.h"]))
