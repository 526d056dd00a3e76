"""The one exception that a user is meant to read."""


class UserError(Exception):
    """A mistake that the user can mend. The message says where, what, and what to do; commands show no traceback."""


def first_line(error: BaseException) -> str:
    """Return the gist of a library's exception, for quoting in a `UserError`."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
