"""The hash families, by the names that a config gives them."""

from __future__ import annotations

import math

from jslide.config.digits import bucket_count, most_digits, wta_base
from jslide.errors import ConfigError
from jslide.lsh.family import HashFamily
from jslide.lsh.minhash import MinHash
from jslide.lsh.simhash import SimHash
from jslide.lsh.wta import WTA, DensifiedWTA
from jslide.ops.signs import MAX_DIGITS

_WTAS = {"wta": WTA, "densified_wta": DensifiedWTA}


def make_family(
    name: str, tables: int, digits: int, bin_size: int = 8, overlapping_digits: bool = False
) -> HashFamily:
    """SimHash's digits are bits, so it ignores `bin_size`."""
    _check_name(name, overlapping_digits)
    if name in _WTAS:
        return _WTAS[name](tables, digits, bin_size, overlapping_digits)
    return MinHash(tables, digits, bin_size) if name == "minhash" else SimHash(tables, digits)


def digits_for(name: str, buckets_wanted: float, bin_size: int = 8, overlapping_digits: bool = False) -> int:
    """The digits, at least 1, whose number of buckets is nearest to `buckets_wanted` as a ratio."""
    _check_name(name, overlapping_digits)
    values, base = (2, 2) if name == "simhash" else (bin_size, wta_base(bin_size, overlapping_digits))
    most = MAX_DIGITS if name == "simhash" else most_digits(values, base)
    return min(
        range(1, most + 1),
        key=lambda digits: abs(math.log(bucket_count(digits, values, base) / max(buckets_wanted, 1))),
    )


def _check_name(name: str, overlapping_digits: bool) -> None:
    if name not in ("simhash", "minhash", *_WTAS):
        raise ConfigError(f"hash must be one of simhash, wta, densified_wta, minhash; got {name!r}.")
    if overlapping_digits and name not in _WTAS:
        raise ConfigError(f"overlapping_digits is for the wta hashes, but hash is {name}.")
