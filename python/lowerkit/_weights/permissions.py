"""Gives a new file the owner, the mode, the ACL and the extended attributes of an old one."""

import contextlib
import os
import stat
import sys

_ACL = "system.posix_acl_access"
# These vouch for the old content, and a write in place would not keep them either.
_OF_THE_CONTENT = ("security.capability", "security.ima", "security.evm")


def _copy_attributes(old: str, new: str) -> bool | None:
    """Copies the extended attributes. Returns whether the ACL was copied; None if it has none."""
    acl_was_copied = None
    if sys.platform == "linux":
        try:
            names = os.listxattr(old)
        except (AttributeError, OSError):  # Python or the file system has no attributes
            return None
        with contextlib.suppress(OSError):
            os.removexattr(new, _ACL)  # what the folder hands down to new files
        # The ACL goes last, since it may take away our right to set the others.
        for name in sorted(set(names).difference(_OF_THE_CONTENT), key=_ACL.__eq__):
            was_copied = False
            with contextlib.suppress(OSError):
                os.setxattr(new, name, os.getxattr(old, name))
                was_copied = True
            if name == _ACL:
                acl_was_copied = was_copied
    return acl_was_copied


def copy(old: str, facts: os.stat_result, new: str) -> None:
    """Copies the owner, mode and attributes, as far as the writer and the file system allow.

    If the group or the ACL cannot be kept, the group gets no more rights than everyone else.
    """
    if sys.platform != "win32":
        for owner in (-1, facts.st_uid):  # the group alone first: only root may give a file away
            with contextlib.suppress(OSError):
                os.chown(new, owner, facts.st_gid)
    mode, acl_was_copied = stat.S_IMODE(facts.st_mode), _copy_attributes(old, new)
    if acl_was_copied is False or (not acl_was_copied and os.stat(new).st_gid != facts.st_gid):
        # The group's bits were an ACL's mask, or were meant for another group.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):
        os.chmod(new, mode)
