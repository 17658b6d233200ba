"""The arena's allocator. An entry may lie in several extents, so free bytes are rarely wasted."""

from kvferry.native.jit import helper, subroutine
from kvferry.store.tables import NONE, SIZE_CLASSES, UNIT_BYTES, Tables


@helper
def rounded(nbytes: int) -> int:
    return max(UNIT_BYTES, nbytes + -nbytes % UNIT_BYTES)


@helper
def _size_class(nbytes: int) -> int:
    """Four classes for each power of two."""
    units, doublings = nbytes // UNIT_BYTES, 0
    while units >= 8:
        units, doublings = units >> 1, doublings + 1
    return 4 * doublings + units


@subroutine
def _list_as_free(tables: Tables, row: int) -> None:
    extent = tables.extents[row]
    size_class = _size_class(extent.size)
    extent.is_free, extent.previous, extent.next = True, NONE, tables.free_lists[size_class]
    tables.extents[extent.next].previous = row
    tables.free_lists[size_class] = row


@subroutine
def _unlist(tables: Tables, row: int) -> None:
    extent = tables.extents[row]
    if extent.previous:
        tables.extents[extent.previous].next = extent.next
    else:
        tables.free_lists[_size_class(extent.size)] = extent.next
    tables.extents[extent.next].previous = extent.previous
    extent.is_free, extent.next = False, NONE


@subroutine
def add_free(tables: Tables, offset: int, size: int, before: int, after: int) -> None:
    totals = tables.totals[0]
    row = totals.spare_extent
    if row:
        totals.spare_extent = tables.extents[row].next
    else:
        row = totals.extent_rows_ever = totals.extent_rows_ever + 1
    totals.extent_rows += 1
    extent = tables.extents[row]
    extent.offset, extent.size, extent.before, extent.after = offset, size, before, after
    tables.extents[before].after = tables.extents[after].before = row
    _list_as_free(tables, row)


@subroutine
def take(tables: Tables, wanted: int, least: int) -> int:
    """An extent of `wanted` bytes, or else the largest if it has `least`, or else NONE."""
    row, own_class = NONE, _size_class(wanted)
    for size_class in range(own_class, SIZE_CLASSES):
        row = tables.free_lists[size_class]
        if row and tables.extents[row].size >= wanted:
            break
    size_class = own_class
    while not row and size_class > 0:
        row, size_class = tables.free_lists[size_class], size_class - 1
    extent, totals = tables.extents[row], tables.totals[0]
    if not row or extent.size < min(wanted, least):
        return NONE
    _unlist(tables, row)
    if extent.size > wanted:
        add_free(tables, extent.offset + wanted, extent.size - wanted, row, extent.after)
        extent.size = wanted
    totals.used_bytes += extent.size
    totals.high_water_bytes = max(totals.high_water_bytes, extent.offset + extent.size)
    return row


@subroutine
def _absorb_next(tables: Tables, row: int) -> None:
    extent, totals = tables.extents[row], tables.totals[0]
    absorbed = tables.extents[extent.after]
    absorbed.next, totals.spare_extent = totals.spare_extent, extent.after
    totals.extent_rows -= 1
    extent.size, extent.after = extent.size + absorbed.size, absorbed.after
    tables.extents[extent.after].before = row


@subroutine
def give_back(tables: Tables, row: int) -> None:
    """Frees a chain of extents, merging each with its free neighbours."""
    while row:
        extent = tables.extents[row]
        following = extent.next
        tables.totals[0].used_bytes -= extent.size
        if tables.extents[extent.after].is_free:
            _unlist(tables, extent.after)
            _absorb_next(tables, row)
        if tables.extents[extent.before].is_free:
            row = extent.before
            _unlist(tables, row)
            _absorb_next(tables, row)
        _list_as_free(tables, row)
        row = following
