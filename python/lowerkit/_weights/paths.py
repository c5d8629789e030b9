"""Questions about paths. None needs the folders above the working one, which may be closed."""

import os

_MOST_LINKS = 40
# With the names that a save adds, a longer path could pass the limit of macOS.
_LONGEST_ANCHORED = 800


def stat_of(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def identity(path: str) -> tuple[int, int] | None:
    """What tells a file from all others, or None if it cannot be reached."""
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_dev, facts.st_ino


def is_same_file(first: str, second: str) -> bool:
    return (found := identity(first)) is not None and found == identity(second)


def folder_of(path: str) -> str:
    return os.path.dirname(path) or os.curdir


def is_same_folder(first: str, second: str) -> bool:
    """Whether two paths lie in one folder."""
    return is_same_file(folder_of(first), folder_of(second))


def anchored(path: str) -> str:
    """The path in a form that survives a change of the working folder, if it has one that works."""
    try:
        absolute = os.path.join(os.getcwd(), path)
    except OSError:
        return path
    works = len(os.fsencode(absolute)) <= _LONGEST_ANCHORED and is_same_folder(absolute, path)
    return absolute if works else path


def hops(path: str) -> list[str]:
    """The path, and then each one that its symbolic links lead to."""
    chain = [path]
    while len(chain) <= _MOST_LINKS and os.path.islink(chain[-1]):
        chain.append(os.path.join(os.path.dirname(chain[-1]), os.readlink(chain[-1])))
    return chain


def resolved(path: str) -> str:
    """Where the links end. That is a descriptor's own link if its file has no name."""
    chain = hops(path)
    if len(chain) == 1 or not os.path.exists(path):
        return chain[-1]
    # Linux marks a descriptor's link in this way once the file has been without its name.
    names = chain[-1], chain[-1].removesuffix(" (deleted)")
    return next((name for name in names if is_same_file(name, path)), chain[-2])


def is_same_name(first: str, second: str) -> bool:
    """Whether replacing one path replaces the other. Two hard links are two names."""
    first, second = resolved(first), resolved(second)
    names = [os.path.basename(path).casefold() for path in (first, second)]
    return names[0] == names[1] and is_same_file(first, second) and is_same_folder(first, second)


def leads_into(path: str, home: str) -> bool:
    """Whether the path ends in this folder or below it, when all links are followed."""
    folder = folder_of(resolved(path))
    if is_same_file(real := os.path.realpath(folder), folder):
        folder = real
    while not is_same_file(folder, home):
        parent = os.path.join(folder, os.pardir)
        if not os.path.isdir(parent) or is_same_file(parent, folder):
            return False
        folder = parent
    return True
