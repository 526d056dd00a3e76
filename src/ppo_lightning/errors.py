"""The endings that a user is meant to read."""

from importlib.util import find_spec


class UserError(Exception):
    """A mistake that the user can mend. The message says where, what, and what to do; commands show no traceback."""


class Diverged(UserError):
    """The weights are beyond repair, and so must not replace a checkpoint."""


def first_line(error: BaseException) -> str:
    """Return the gist of a library's exception, for quoting in a `UserError`."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Refuse with the install command if the optional `module` is absent."""
    if find_spec(module) is None:
        raise UserError(f"{purpose} needs {module}. In the project's folder, run: pip install '.[{extra}]'")


class Unfinished(SystemExit):
    """A run that a signal stopped, after it had saved. The status is the shell's for that signal."""
