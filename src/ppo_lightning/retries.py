"""How long to wait before something that failed is tried again."""

LONGEST_PAUSE_SECONDS = 30


def pause_before(retry: int) -> float:
    """Return the seconds before a retry, counted from 0. They double from a quarter."""
    return float(min(2**retry / 4, LONGEST_PAUSE_SECONDS))
