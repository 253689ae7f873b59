"""Numba compilation: small kernels that are called from a few entry points with an on-disk cache."""

import hashlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import DTypeLike, NDArray

Record = Any  # one element of a structured array; compiled code reads and writes its fields as attributes
Records = Any  # a structured array
Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Reference counting of arrays costs more than a small kernel's work, so Numba's runtime (NRT) is disabled. That
# also disables allocation: the caller passes in every array.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from compiled code. Import kernels by name, so that `entry_point` can hash them."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call from Python, and cache it on disk. Define it after its kernels.

    Numba invalidates its cache only for edits in the function's own file, so the cache name includes a digest of
    every kernel and constant that the function references.
    """
    parts = "\n".join(_iter_cache_key_parts(cast(FunctionType, function), set()))
    function.__qualname__ += "_" + hashlib.sha256(f"{_OPTIONS}{parts}".encode()).hexdigest()[:12]
    return cast(Function, numba.njit(cache=True, nogil=True, **_OPTIONS)(function))


def make_record_dtype(**fields: DTypeLike) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


def to_read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only view. Arrow and Ray return such arrays, and Numba compiles each mutability separately."""
    view = array.view()
    view.flags.writeable = False
    return view


def _iter_cache_key_parts(function: FunctionType, visited: set[FunctionType]) -> Iterator[str]:
    visited.add(function)
    code = function.__code__
    yield repr((code.co_code, code.co_consts, code.co_names))
    for value in map(function.__globals__.get, code.co_names):
        if isinstance(value, FunctionType) and value not in visited:
            yield from _iter_cache_key_parts(value, visited)
        elif isinstance(value, int | float):
            yield repr(value)
