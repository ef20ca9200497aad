"""DLPack's (code, bits, lanes), by the names that NumPy, ml_dtypes and torch share."""

from typing import Any, TypeAlias

import numpy as np

from tensorferry import _core
from tensorferry.errors import InvalidArgument

Triple: TypeAlias = tuple[int, int, int]

STRINGS: Triple = (128, 8, 1)

BY_NAME: dict[str, Triple] = {
    _core.dtype_name(triple): triple
    for triple in [
        *((code, bits, 1) for code in (0, 1) for bits in (8, 16, 32, 64)),
        *((2, bits, 1) for bits in (16, 32, 64)),
        (4, 16, 1),
        *((5, bits, 1) for bits in (32, 64, 128)),
        *((code, 8, 1) for code in range(6, 15)),
        (17, 4, 2),
    ]
}


def parse(dtype: Any) -> Triple:
    if isinstance(dtype, tuple):
        limits = (2**8, 2**8, 2**16)
        if len(dtype) == 3 and all(n in range(end) for n, end in zip(dtype, limits, strict=True)):
            return dtype
    elif triple := BY_NAME.get(str(dtype).removeprefix("torch.")):
        return triple
    else:
        try:
            if dtype is not None and np.dtype(dtype).isnative:
                return BY_NAME[np.dtype(dtype).name]
        except (TypeError, KeyError):
            pass
    raise InvalidArgument(f"{dtype!r} is not a dtype. The names are: {', '.join(BY_NAME)}")
