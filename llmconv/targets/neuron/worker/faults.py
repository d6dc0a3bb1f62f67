"""The worker's own failures, apart from the library's."""


class Inconclusive(Exception):
    """The worker cannot tell whether the artifact is sound."""


class MalformedGraph(Exception):
    """A graph or a buffer breaks XLA's rules: the library built it from files that do not suit it."""
