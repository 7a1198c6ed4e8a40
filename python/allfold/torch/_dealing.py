"""Dealing parts out to ranks."""

MOST_PARTS = 4096


def even_shares(total: int, shares: int) -> list[int]:
    return [total // shares + (index < total % shares) for index in range(shares)]
