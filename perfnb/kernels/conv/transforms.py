"""Winograd's transforms F(2×2, 3×3) and F(4×4, 3×3), on 16 channels at once.

A tile of m × m outputs is Aᵀ [(G w Gᵀ) * (Bᵀ x B)] A, which takes (m + 2)² multiplications where
the direct sum takes 9 m². The matrices evaluate and interpolate polynomials at 0, at pairs ±p and
at infinity. Each pair shares its even and odd terms, so a matrix is applied in two sparse steps.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.polynomial import polynomial

from perfnb.kernels import simd
from perfnb.kernels.jit import Array
from perfnb.kernels.simd import CONTRACT, FLOATS, POINTER, VECTOR

_PAIRS = {2: (1.0,), 4: (0.75, 1.5)}
"""By tile size. These points give a third of the rounding error of the usual ±1 and ±2."""
_WORD = ir.IntType(64)


def _steps(m: int) -> dict[str, list[Array]]:
    """Return Bᵀ, G and A, each as the two matrices to apply in turn."""
    points = [0.0, *(sign * p for p in _PAIRS[m] for sign in (1, -1))]
    b, g, a = np.zeros((m + 2, m + 2)), np.zeros((m + 2, 3)), np.zeros((m + 2, m))
    for i, point in enumerate(points):
        b[i, :-1] = polynomial.polyfromroots([p for p in points if p != point])
        g[i] = point ** np.arange(3) / polynomial.polyval(point, b[i])
        a[i] = point ** np.arange(m)
    b[-1], g[-1, -1], a[-1, -1] = polynomial.polyfromroots(points), 1, 1
    pairing = np.eye(m + 2)
    for i in range(1, m + 1, 2):
        pairing[i : i + 2, i : i + 2] = [[1, 1], [1, -1]]
    matrices = {"B": b, "G": g, "A": a}
    return {name: [np.linalg.solve(pairing, whole), pairing] for name, whole in matrices.items()}


def _combine(builder: Any, factors: Array, values: list[Any]) -> Any:
    terms = [(f, v) for f, v in zip(factors, values, strict=True) if abs(f) > 1e-12]
    found = None
    for factor, value in sorted(terms, key=lambda term: term[0] != 1):
        term = builder.fmul(value, simd.constant(factor), flags=CONTRACT)
        found = term if found is None else builder.fadd(found, term, flags=CONTRACT)
    return found


def _emit(builder: Any, steps: list[Array], source: Any, target: Any, offset: Any) -> None:
    """Transform the columns of a tile, and then its rows."""
    inputs, outputs = steps[0].shape[1], steps[-1].shape[0]
    between = cgutils.alloca_once(builder, FLOATS, size=inputs * outputs)
    middle = builder.bitcast(between, source[0].type), _WORD(inputs * simd.LANES), _WORD(simd.LANES)

    def place(matrix: Any, row: Any, column: Any) -> Any:
        shift = builder.add(builder.mul(row, matrix[1]), builder.mul(column, matrix[2]))
        return builder.gep(matrix[0], [shift])

    def transformed(places: list[Any]) -> list[Any]:
        values = [simd.read(builder, at) for at in places]
        for step in steps:
            values = [_combine(builder, factors, values) for factors in step]
        return values

    with cgutils.for_range(builder, _WORD(inputs)) as column:
        places = [place(source, _WORD(i), column.index) for i in range(inputs)]
        for i, value in enumerate(transformed(places)):
            simd.write(builder, place(middle, _WORD(i), column.index), value)
    with cgutils.for_range(builder, _WORD(outputs)) as row:
        places = [place(middle, row.index, _WORD(j)) for j in range(inputs)]
        for j, value in enumerate(transformed(places)):
            shifted = value if offset is None else builder.fadd(value, offset)
            simd.write(builder, place(target, row.index, _WORD(j)), shifted)


def _transform(name: str, transposed: bool = False, with_offset: bool = False) -> Any:
    """Make `transform(m, source, its row and column strides, target, its strides[, offset])`."""

    def emit(builder: Any, m: Any, *args: Any) -> None:
        for size in _PAIRS:
            steps = _steps(size)[name]
            steps = [step.T for step in reversed(steps)] if transposed else steps
            with builder.if_then(builder.icmp_signed("==", m, _WORD(size))):
                _emit(builder, steps, args[:3], args[3:6], args[6] if with_offset else None)

    matrix = POINTER, types.int64, types.int64
    return simd.instruction(types.none, types.int64, *matrix * 2, *[VECTOR] * with_offset)(emit)


from_input = _transform("B")
from_weights = _transform("G")
from_output_gradient = _transform("A")
to_output = _transform("A", transposed=True, with_offset=True)
to_weight_gradient = _transform("G", transposed=True)
