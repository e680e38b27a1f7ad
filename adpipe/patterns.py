"""Table and topic patterns."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


class Patterns:
    """Shell globs, with `!` to exclude. Exclusions alone mean "everything else".

    A pattern also matches its own text, so a name with `[` in it needs no escaping.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        patterns = list(patterns)
        self._excluded = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
        self._included = [pattern for pattern in patterns if not pattern.startswith("!")]
        if self._excluded and not self._included:
            self._included = ["*"]

    def __contains__(self, name: str) -> bool:
        return _any_match(name, self._included) and not _any_match(name, self._excluded)


def _any_match(name: str, patterns: list[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
