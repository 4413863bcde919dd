"""Rounding for planners."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
