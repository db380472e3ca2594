"""Triton kernels: Adafactor, AdamW and unpacking. `fused.py` launches them, and `optimizers.py` is their reference.

There are no atomic additions. Every sum has a fixed order, so a resumed run gets the same bits.
Arguments come in the order of `fused.launch`: what is read, edited and filled, then floats, integers and constants.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as T

from nbmem.techniques import fused, int12, optimizers

# A program works on LANES blocks of weights at a time. In a matrix, they are STRIP rows of WIDTH columns.
BLOCK, LANES, WIDTH = map(constexpr, (int12.BLOCK, fused.LANES, fused.TILE_COLUMNS))
STRIP, MOST_TILES, CHUNK = map(constexpr, (fused.STRIP_ROWS, fused.MOST_TILES, fused.CHUNK))
BETA_1, BETA_2, EPSILON, FLOOR = map(constexpr, (*optimizers.BETAS, optimizers.EPSILON, optimizers.Adafactor.FLOOR))
FP32, FP16, BF16, INT12 = map(constexpr, range(4))  # How a weight is stored.
INFINITY, COLUMNS = constexpr(float("inf")), constexpr(fused.TABLE_COLUMNS)


@triton.jit
def _power_of_two(exponent: T) -> T:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _read(weight: T, starts: T, inside: T, size: T, KIND: constexpr) -> T:
    """In fp32, the blocks that begin at `starts`. `size` is the tensor's."""
    place = tl.arange(0, BLOCK)[None, :]
    if KIND == INT12:
        high = tl.load(weight + starts[:, None] + place, inside, 0).to(tl.int32)
        low = tl.load(weight + size + starts[:, None] // 2 + place % (BLOCK // 2), inside, 0).to(tl.int32)
        exponent = tl.load(weight + size + size // 2 + starts // BLOCK, tl.max(inside.to(tl.int32), 1) > 0, 0)
        codes = high * 16 + ((low >> (place // (BLOCK // 2) * 4)) & 15) - 2048
        values = codes.to(tl.float32) * _power_of_two(exponent.to(tl.int32) - 24)[:, None]
    else:
        values = tl.load(weight + starts[:, None] + place, inside, 0).to(tl.float32)
    return values


@triton.jit
def _write(weight: T, values: T, starts: T, inside: T, size: T, noise: T, seed: T, KIND: constexpr) -> None:
    """Rounded as `precision.Rounder` and `int12.pack` round, with the same noise."""
    place = tl.arange(0, BLOCK)[None, :]
    index = starts[:, None] + place
    if KIND != FP32:
        period: constexpr = 65536 if KIND == BF16 else 8192
        drawn = tl.load(noise + ((index + seed) & (period - 1)))
        if KIND != BF16:
            values = tl.minimum(tl.maximum(values, -65504.0), 65504.0)
    if KIND == INT12:
        largest = tl.max(tl.abs(values), 1)
        exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 137, -24)
        exponent += (largest * _power_of_two(-exponent) > 2047.0).to(tl.int32)
        scaled = values * _power_of_two(-exponent)[:, None]
        below = tl.floor(scaled)
        codes = below.to(tl.int32) + (scaled - below + drawn.to(tl.float32) / period >= 1.0).to(tl.int32) + 2048
        is_there = tl.max(inside.to(tl.int32), 1) > 0
        low = tl.sum(tl.reshape((codes & 15) << (place // (BLOCK // 2) * 4), (LANES, 2, BLOCK // 2)), 1)
        tl.debug_barrier()  # Other threads must have read the bytes that their weights share with these.
        tl.store(weight + index, (codes >> 4).to(tl.uint8), inside)
        half = tl.arange(0, BLOCK // 2)[None, :]
        tl.store(weight + size + starts[:, None] // 2 + half, low.to(tl.uint8), is_there[:, None])
        tl.store(weight + size + size // 2 + starts // BLOCK, (exponent + 24).to(tl.uint8), is_there)
    else:
        if KIND != FP32:
            values = ((values.to(tl.int32, bitcast=True) + drawn) & -period).to(tl.float32, bitcast=True)
        tl.store(weight + index, values.to(weight.dtype.element_ty), inside)


@triton.jit
def _stretch(number: T, size: T) -> tuple[T, T]:
    """The blocks of a flat tensor that fall to one program, and which of their places exist."""
    starts = (number.to(tl.int64) * LANES + tl.arange(0, LANES)) * BLOCK
    return starts, starts[:, None] + tl.arange(0, BLOCK)[None, :] < size


@triton.jit
def _sum(partials: T, count: T) -> T:
    index = tl.arange(0, MOST_TILES)
    return tl.sum(tl.load(partials + index, index < count, 0.0))


@triton.jit
def _factor(norm: T, shared: T, max_norm: T) -> T:
    """Undoes the loss scale, and clips. Zero where the update is skipped. See `Updater._gradient_scale`."""
    unscale, least_norm, joint_norm = tl.load(shared), tl.load(shared + 1), tl.load(shared + 2)
    factor = unscale / tl.maximum((tl.maximum(norm, least_norm) + 1e-6) / max_norm, 1.0)
    return tl.where((norm < INFINITY) & (joint_norm < INFINITY), factor, 0.0)


@triton.jit
def _power(base: T, exponent: T) -> T:
    return tl.exp2(exponent * tl.log2(base))


@triton.jit
def _one_less_power(base: constexpr, steps: T) -> T:
    """1 - base ** steps. Near 1, the series keeps the digits that the subtraction would lose."""
    x = steps * tl.log(tl.full((), base, tl.float64)).to(tl.float32)
    return tl.where(x > -0.05, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), 1 - tl.exp(x))


@triton.jit
def _adamw(gradient: T, mean: T, mean_square: T, index: T, inside: T, factor: T, steps: T) -> T:
    """Moves the moments on, and gives the direction."""
    scaled = tl.load(gradient + index, inside, 0).to(tl.float32) * factor
    first = BETA_1 * tl.load(mean + index, inside, 0.0) + (1 - BETA_1) * scaled
    second = BETA_2 * tl.load(mean_square + index, inside, 0.0) + (1 - BETA_2) * scaled * scaled
    tl.store(mean + index, first, inside)
    tl.store(mean_square + index, second, inside)
    return first / _one_less_power(BETA_1, steps) / (tl.sqrt(second / _one_less_power(BETA_2, steps)) + EPSILON)


@triton.jit(do_not_specialize=["count"])
def begin(
    partials: T, shared: T, steps: T, norm: T, factor: T, max_norm: T, count: T, SQUARES: constexpr, RAW: constexpr
) -> None:
    """One program. From a norm, or from sums of `SQUARES`, which still bear the loss scale if `RAW`."""
    found = _sum(partials, count)
    if SQUARES:
        found = tl.sqrt(found)
    if RAW:
        found *= tl.load(shared)
    scale = _factor(found, shared, max_norm)
    counted = tl.load(steps) + (scale > 0).to(tl.float32)
    tl.debug_barrier()
    tl.store(norm, found)
    tl.store(factor, scale)
    tl.store(steps, counted)


@triton.jit(do_not_specialize=["seed"])
def adamw(
    gradient: T, factor: T, steps: T, noise: T, weight: T, mean: T, mean_square: T,
    lr: T, decay: T, size: T, seed: T, KIND: constexpr,
) -> None:  # fmt: skip
    if tl.load(factor) > 0:
        starts, inside = _stretch(tl.program_id(0), size)
        index = starts[:, None] + tl.arange(0, BLOCK)[None, :]
        direction = _adamw(gradient, mean, mean_square, index, inside, tl.load(factor), tl.load(steps))
        values = _read(weight, starts, inside, size, KIND) * (1 - lr * decay) - lr * direction
        _write(weight, values, starts, inside, size, noise, seed, KIND)


# Adafactor reads a gradient three times, a tile to a program: for its squares, for the step's size, and to step.


@triton.jit
def _strip(gradient: T, top: T, rows: T, columns: T) -> tuple[T, T, T]:
    """Of this program's tile: the gradient in fp32, its rows and its columns."""
    row = top + tl.arange(0, STRIP)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    return (
        tl.load(gradient + row.to(tl.int64)[:, None] * columns + column[None, :], inside, 0).to(tl.float32),
        row,
        column,
    )


@triton.jit
def squares(gradient: T, by_row: T, by_column: T, by_tile: T, rows: T, columns: T, tile_rows: T) -> None:
    down, across = tl.program_id(0), tl.program_id(1)
    sums = tl.zeros((STRIP, WIDTH), tl.float32)
    for offset in range(0, tile_rows, STRIP):
        values, row, _ = _strip(gradient, down * tile_rows + offset, rows, columns)
        sums += values * values
        tl.store(by_row + across * rows + row, tl.sum(values * values, 1), row < rows)
    column, column_sums = across * WIDTH + tl.arange(0, WIDTH), tl.sum(sums, 0)
    tl.store(by_column + down * columns + column, column_sums, column < columns)
    tl.store(by_tile + down * tl.num_programs(1) + across, tl.sum(column_sums))


@triton.jit
def _average(partials: T, moments: T, chunk: T, length: T, parts: T, share: T, pace: T) -> T:
    index = chunk * CHUNK + tl.arange(0, CHUNK)
    total = tl.zeros((CHUNK,), tl.float32)
    for part in range(parts):
        total += tl.load(partials + part * length + index, index < length, 0.0)
    before = tl.load(moments + index, index < length, 0.0)
    after = (1 - pace) * before + pace * (total * share + FLOOR)
    tl.store(moments + index, after, index < length)
    return tl.sum(tl.where(index < length, after, 0.0))


@triton.jit(do_not_specialize=["tiles_down", "tiles_across"])
def moments(
    by_row: T, by_column: T, factor: T, steps: T, row_moments: T, column_moments: T, row_totals: T,
    rows: T, columns: T, tiles_down: T, tiles_across: T,
) -> None:  # fmt: skip
    """The first programs take the rows, and the others the columns."""
    scale, chunk, row_chunks = tl.load(factor), tl.program_id(0), tl.cdiv(rows, CHUNK)
    if scale > 0:
        pace = _power(tl.load(steps), -0.8)
        if chunk < row_chunks:
            total = _average(by_row, row_moments, chunk, rows, tiles_across, scale * scale / columns, pace)
            tl.store(row_totals + chunk, total)
        else:
            _average(by_column, column_moments, chunk - row_chunks, columns, tiles_down, scale * scale / rows, pace)


@triton.jit
def _inverse_root(moments: T, index: T, length: T) -> T:
    return tl.rsqrt(tl.maximum(tl.load(moments + index, index < length, 1.0), FLOOR))


@triton.jit
def step_size(
    gradient: T, factor: T, row_moments: T, column_moments: T, row_totals: T, by_tile: T,
    rows: T, columns: T, tile_rows: T,
) -> None:  # fmt: skip
    root_mean, scale = tl.sqrt(_sum(row_totals, tl.cdiv(rows, CHUNK)) / rows), tl.load(factor)
    sums = tl.zeros((STRIP, WIDTH), tl.float32)
    for offset in range(0, tile_rows, STRIP):
        values, row, column = _strip(gradient, tl.program_id(0) * tile_rows + offset, rows, columns)
        values = values * scale * _inverse_root(column_moments, column, columns)[None, :]
        values *= (_inverse_root(row_moments, row, rows) * root_mean)[:, None]
        sums += values * values
    tl.store(by_tile + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.sum(tl.sum(sums, 0)))


@triton.jit(do_not_specialize=["seed"])
def adafactor(
    gradient: T, factor: T, row_moments: T, column_moments: T, row_totals: T, by_tile: T, noise: T, weight: T,
    lr: T, decay: T, rows: T, columns: T, tile_rows: T, size: T, seed: T, KIND: constexpr,
) -> None:  # fmt: skip
    scale = tl.load(factor)
    if scale > 0:
        rms = tl.sqrt(_sum(by_tile, tl.num_programs(0) * tl.num_programs(1)) / size)
        pace = lr * tl.sqrt(_sum(row_totals, tl.cdiv(rows, CHUNK)) / rows) / tl.maximum(rms, 1.0)
        lane, place = tl.arange(0, LANES), tl.arange(0, BLOCK)[None, :]
        left = tl.program_id(1) * WIDTH + lane % (WIDTH // BLOCK) * BLOCK
        column_factors = _inverse_root(column_moments, left[:, None] + place, columns)
        for offset in range(0, tile_rows, STRIP):
            row = tl.program_id(0) * tile_rows + offset + lane // (WIDTH // BLOCK)
            starts, inside = (
                row.to(tl.int64) * columns + left,
                (row < rows)[:, None] & (left[:, None] + place < columns),
            )
            direction = tl.load(gradient + starts[:, None] + place, inside, 0).to(tl.float32) * scale * column_factors
            direction *= (_inverse_root(row_moments, row, rows) * pace)[:, None]
            values = _read(weight, starts, inside, size, KIND) * (1 - lr * decay) - direction
            _write(weight, values, starts, inside, size, noise, seed, KIND)


@triton.jit
def small(table: T, shared: T, noise: T, lr: T, decay: T, max_norm: T, IS_ADAMW: constexpr, KIND: constexpr) -> None:
    """A whole update to each program. Its row of the table has a tensor's addresses and numbers."""
    entry = table + tl.program_id(0) * COLUMNS
    in_fp32: constexpr = tl.pointer_type(tl.float32)
    stored: constexpr = tl.float32 if KIND == FP32 else tl.float16 if KIND == FP16 else tl.bfloat16
    gradient, weight = tl.load(entry).to(tl.pointer_type(stored)), tl.load(entry + 1).to(tl.pointer_type(stored))
    norm, steps = tl.load(entry + 2).to(in_fp32), tl.load(entry + 3).to(in_fp32)
    mean, mean_square = tl.load(entry + 4).to(in_fp32), tl.load(entry + 5).to(in_fp32)
    size, seed, is_matrix = tl.load(entry + 6), tl.load(entry + 7), tl.load(entry + 8)
    stretches, place = tl.cdiv(size, LANES * BLOCK).to(tl.int32), tl.arange(0, BLOCK)[None, :]
    sums = tl.zeros((LANES, BLOCK), tl.float32)
    for number in range(stretches):
        starts, inside = _stretch(tl.zeros((), tl.int32) + number, size)
        values = tl.load(gradient + starts[:, None] + place, inside, 0).to(tl.float32)
        sums += values * values
    found = tl.sqrt(tl.sum(tl.sum(sums, 1))) * tl.load(shared)
    scale, count = _factor(found, shared, max_norm), tl.load(steps) + 1
    tl.debug_barrier()
    tl.store(norm, found)
    if scale > 0:
        tl.store(steps, count)
        rate = lr
        if not IS_ADAMW:
            pace, sums = _power(count, -0.8), tl.zeros((LANES, BLOCK), tl.float32)
            for number in range(stretches):
                starts, inside = _stretch(tl.zeros((), tl.int32) + number, size)
                index = starts[:, None] + place
                values = tl.load(gradient + index, inside, 0).to(tl.float32) * scale
                after = (1 - pace) * tl.load(mean_square + index, inside, 0.0) + pace * (values * values + FLOOR)
                tl.store(mean_square + index, after, inside)
                sums += values * values / tl.maximum(after, FLOOR)
            rate = lr / tl.maximum(tl.sqrt(tl.sum(tl.sum(sums, 1)) / size), 1.0)
            tl.debug_barrier()
        for number in range(stretches):
            starts, inside = _stretch(tl.zeros((), tl.int32) + number, size)
            index = starts[:, None] + place
            if IS_ADAMW:
                direction = _adamw(gradient, mean, mean_square, index, inside, scale, count)
            else:
                direction = tl.load(gradient + index, inside, 0).to(tl.float32) * scale
                direction *= _inverse_root(mean_square, index, size)
            values = _read(weight, starts, inside, size, KIND) * (1 - lr * decay * is_matrix) - rate * direction
            _write(weight, values, starts, inside, size, noise, seed, KIND)


@triton.jit
def unpack(packed: T, weight: T, size: T) -> None:
    starts, inside = _stretch(tl.program_id(0), size)
    values = _read(packed, starts, inside, size, INT12)
    tl.store(weight + starts[:, None] + tl.arange(0, BLOCK)[None, :], values.to(tl.float16), inside)
