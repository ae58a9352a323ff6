"""Whether this process was forked from one that had imported recurra."""

import os

is_child = False


def _note_fork() -> None:
    global is_child
    is_child = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
