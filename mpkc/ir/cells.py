"""Cuts each buffer along every edge of every access, so that analyses can work on a few cells, not on all elements."""

from collections.abc import Iterable

import numpy as np

from mpkc.ir.index import Integers
from mpkc.ir.stages import StageGraph
from mpkc.ir.storage import Access, elements_of

CellIndex = tuple[slice, slice | Integers]


class Cells:
    def __init__(self, graph: StageGraph, accesses: Iterable[Access]) -> None:
        rows = {number: {*buffer.rows.all} for number, buffer in enumerate(graph.buffers)}
        columns = {number: {0, buffer.size} for number, buffer in enumerate(graph.buffers)}
        for access in (x for x in accesses if not x.scattered):
            rows[access.ref.buffer].update(access.rows)
            columns[access.ref.buffer].update(*access.region)
        self._rows = [{edge: n for n, edge in enumerate(sorted(rows[buffer]))} for buffer in columns]
        self._columns = [{edge: n for n, edge in enumerate(sorted(edges))} for edges in columns.values()]

    def grid(self, buffer: int) -> Integers:
        """An array with -1 for each of a buffer's cells."""
        return np.full((len(self._rows[buffer]) - 1, len(self._columns[buffer]) - 1), -1, np.int32)

    def of(self, access: Access) -> CellIndex:
        if access.scattered:
            return slice(None), slice(None)
        rows, columns = self._rows[access.ref.buffer], self._columns[access.ref.buffer]
        region = tuple((columns[start], columns[stop]) for start, stop in access.region)
        return slice(rows[access.rows[0]], rows[access.rows[1]]), elements_of(region)
