"""How a table's digits make up its bucket id."""

from __future__ import annotations

import math

from jslide.errors import ConfigError

MOST_BUCKETS = 2**31 - 1  # every code is then an int32 below `PAD`


def bucket_count(digits: int, values: int, base: int) -> int:
    """One more than the largest number whose digits, each in range(values), are read in `base`."""
    return 1 + (values - 1) * sum(base**position for position in range(digits))


def most_digits(values: int, base: int) -> int:
    return max((n for n in range(1, 31) if bucket_count(n, values, base) <= MOST_BUCKETS), default=0)


def check_digits(digits: int, values: int, base: int) -> None:
    if digits < 1 or values < 2:
        raise ConfigError(f"a hash needs digits >= 1 and bin_size >= 2; got {digits} and {values}.")
    if digits > (most := most_digits(values, base)):
        raise ConfigError(
            f"{digits} digits of {values} values each are too many for a 32-bit bucket id. "
            f"Set digits to at most {most}."
        )


def wta_base(bin_size: int, overlapping_digits: bool) -> int:
    """G-SLIDE shifts each digit by floor(ln bin_size) bits, too few to keep the digits apart."""
    return 1 << int(math.log(max(bin_size, 1))) if overlapping_digits else bin_size
