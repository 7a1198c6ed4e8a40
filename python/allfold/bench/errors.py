"""How a benchmark ends early."""


class BenchError(Exception):
    """A run failed. An empty message means that the worker has already explained."""

    status = 1


class RefusedError(BenchError):
    """The run cannot be made as it was asked for."""

    status = 2
