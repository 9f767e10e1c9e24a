"""Selects the tile of a launch from its sizes, so that no call needs autotuning."""

from dataclasses import dataclass

#: The 32-bit registers that the tiles of one program may occupy, of 65,536 on a processor.
_REGISTER_BUDGET = 32768
#: The widest row that any kernel holds in registers, in 32-bit words.
_GUARANTEED_BLOCK = 8192


@dataclass(frozen=True)
class Tiling:
    #: The rows and columns of a tile. Both are powers of two.
    row_count: int
    column_count: int
    thread_count: int
    #: The programs that each processor runs, if they accumulate sums across rows.
    programs_per_processor: int


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def select_elementwise_tiling(width: int, sums_rows: bool) -> Tiling:
    """Return the tiling of a kernel without reductions, whose rows may span programs."""
    tile_size = 2048 if sums_rows else 1024
    column_count = min(round_up_to_power_of_two(width), 256 if sums_rows else tile_size)
    return Tiling(tile_size // column_count, column_count, 128, 8)


def select_wide_tiling(width: int, word_count: int) -> Tiling:
    """Return the tiling of a kernel that loops over the columns."""
    column_count = round_up_to_power_of_two(divide_rounding_up(width, 3))
    return Tiling(1, min(column_count, 4096 // word_count), 512, 2)


def select_row_tiling(width: int, tile_count: int, word_count: int) -> Tiling | None:
    """Return the tiling of a kernel with reductions, whose programs own whole rows.

    The kernel holds `tile_count` tiles at once, and an element takes `word_count`
    registers. Return None if a row does not fit.
    """
    column_count = round_up_to_power_of_two(width)
    max_words = max(_REGISTER_BUDGET // tile_count, _GUARANTEED_BLOCK)
    if column_count * word_count > max_words:
        return None
    tile_size = max(column_count, 1024)
    tile_words = tile_size * word_count
    thread_count = min(max(tile_words // 16, 128), 1024)
    programs_per_processor = min(max(8192 // tile_words, 1), 4)
    return Tiling(
        tile_size // column_count, column_count, thread_count, programs_per_processor
    )


def select_loop_tiling(width: int, has_reductions: bool) -> Tiling | None:
    """Return the tiling of a loop kernel, or None if a reduced row does not fit.

    Each step waits for the previous one, so small tiles keep the processors busy.
    """
    column_count = round_up_to_power_of_two(width)
    if not has_reductions:
        column_count = min(column_count, 128)
    elif column_count > _GUARANTEED_BLOCK:
        return None
    tile_size = max(column_count, 256 if has_reductions else 128)
    thread_count = min(max(tile_size // 4, 64), 512)
    return Tiling(tile_size // column_count, column_count, thread_count, 1)
