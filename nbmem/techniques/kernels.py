"""Triton kernels for both AdamWs, Adafactor, and unpacking 12-bit weights (int12.py). fused.py launches them.

The problem: in plain PyTorch an update is dozens of launches for each tensor, and most of them read and write the
whole tensor in fp32. A kernel here undoes the loss scale, clips, updates and rounds while the values are in registers.

The method: work that needs a sum over the whole tensor is split across kernels. Each program writes a partial sum, and
the programs of the next kernel each add up all the partial sums for themselves. The kernels, in launch order:

    AdamW           torch's norm, `norm_and_factor`, `adamw`
    8-bit AdamW     torch's norm, `norm_and_factor`, `adamw_8bit`
    Adafactor       `squares`, `norm_and_factor`, `moments`, `direction_squares`, `adafactor`
    Small tensors   `small` alone, which updates many in one launch. With Adafactor it takes only vectors.

The units of work, whose sizes are in tiling.py:

    group     GROUP consecutive weights, which share one exponent in int12
    stretch   GROUPS_AT_ONCE consecutive groups of a flat tensor
    strip     as many weights of a matrix, as STRIP_ROWS rows of TILE_COLUMNS
    tile      one program's rectangle of a matrix: several strips, one below the other
    chunk     CHUNK of Adafactor's row moments or column moments

The invariants:

- optimizers.py, clipping.py, rounding.py and int12.py are the reference. fused_check.py compares the results.
- There are no atomic additions. Every sum has a fixed order, so the same gradient always gives the same bits.
- `factor` multiplies the gradient, to unscale and clip it. Zero skips the update: no weight and no state changes.
  Only 8-bit moments decay even then, as bitsandbytes' do.
- No sum has more than MOST_TILES partial sums. `fused.takes` leaves a larger tensor to the plain update.
- The rows of an int12 weight are whole groups. `int12.packable` packs no others.
- Arguments come in the order of `fused.launch`: read-only tensors, tensors updated in place, outputs, floats,
  integers, and constexprs.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as T  # Triton has this one type for pointers, scalars and blocks of values.

from nbmem.techniques import clipping, int12, optimizers, rounding, tiling

# A kernel may read only those globals that are wrapped as constants.
GROUP = constexpr(int12.BLOCK)
LARGEST_CODE = constexpr(int12.LARGEST)
LEAST_EXPONENT = constexpr(int12.LEAST_EXPONENT)
GROUPS_AT_ONCE = constexpr(tiling.LANES)
TILE_COLUMNS = constexpr(tiling.TILE_COLUMNS)
STRIP_ROWS = constexpr(tiling.STRIP_ROWS)
MOST_TILES = constexpr(tiling.MOST_TILES)
CHUNK = constexpr(tiling.CHUNK)
TABLE_COLUMNS = constexpr(tiling.TABLE_COLUMNS)
FP32, FP16, BF16, INT12 = map(constexpr, (tiling.FP32, tiling.FP16, tiling.BF16, tiling.INT12))
BETA_1, BETA_2 = map(constexpr, optimizers.BETAS)
EPSILON = constexpr(optimizers.EPSILON)
CODE_BLOCK = constexpr(optimizers.AdamW8Bit.BLOCK)
CODES = constexpr(optimizers.AdamW8Bit.CODES)
ADAFACTOR_EPSILON = constexpr(optimizers.Adafactor.FLOOR)
DECAY_EXPONENT = constexpr(optimizers.Adafactor.DECAY_EXPONENT)
NORM_EPSILON = constexpr(clipping.NORM_EPSILON)
FP16_MAX = constexpr(rounding.FP16_MAX)
INFINITY = constexpr(float("inf"))


# Reading and writing weights. A program holds them as GROUPS_AT_ONCE rows of GROUP. `starts` has the position of
# each row's first weight in the flat tensor, `inside` is true for the weights within bounds, and `size` is the number
# of weights in the whole tensor.


@triton.jit
def _stretch(number: T, size: T) -> tuple[T, T]:
    """Return `starts` and `inside` for a flat tensor's `number`-th stretch."""
    starts = (number.to(tl.int64) * GROUPS_AT_ONCE + tl.arange(0, GROUPS_AT_ONCE)) * GROUP
    inside = starts[:, None] + tl.arange(0, GROUP)[None, :] < size
    return starts, inside


@triton.jit
def _power_of_two(exponent: T) -> T:
    """Build 2 ** exponent from its bits: fp32's exponent field has a bias of 127, and begins at bit 23."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _read(weight: T, starts: T, inside: T, size: T, KIND: constexpr) -> T:
    """Return the weights in fp32."""
    place = tl.arange(0, GROUP)[None, :]
    if KIND == INT12:
        # The layout: `size` bytes with each code's top 8 bits. Then `size / 2` bytes with their low 4 bits, where
        # byte j of a group holds those of its weights j and j + GROUP / 2. Then one byte for each group's exponent.
        group_exists = tl.max(inside.to(tl.int32), 1) > 0
        high = tl.load(weight + starts[:, None] + place, inside, 0).to(tl.int32)
        low_pairs = tl.load(weight + size + starts[:, None] // 2 + place % (GROUP // 2), inside, 0).to(tl.int32)
        exponent = tl.load(weight + size + size // 2 + starts // GROUP, group_exists, 0).to(tl.int32) + LEAST_EXPONENT
        low = (low_pairs >> (place // (GROUP // 2) * 4)) & 15
        codes = high * 16 + low - (LARGEST_CODE + 1)
        values = codes.to(tl.float32) * _power_of_two(exponent)[:, None]
    else:
        values = tl.load(weight + starts[:, None] + place, inside, 0).to(tl.float32)
    return values


@triton.jit
def _pack(packed: T, values: T, fractions: T, starts: T, inside: T, size: T) -> None:
    """Store fp32 values in int12, as `int12.pack` does. `fractions` is the noise, from 0 up to 1."""
    place = tl.arange(0, GROUP)[None, :]
    largest = tl.max(tl.abs(values), 1)
    # Take off fp32's bias of 127, and 10 more, so that the group's largest value scales into [1024, 2048).
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - (127 + 10), LEAST_EXPONENT)
    exponent += (largest * _power_of_two(-exponent) > LARGEST_CODE).to(tl.int32)
    scaled = values * _power_of_two(-exponent)[:, None]
    below = tl.floor(scaled)
    rises = scaled - below + fractions >= 1.0
    codes = below.to(tl.int32) + rises.to(tl.int32) + (LARGEST_CODE + 1)
    low_pairs = tl.sum(tl.reshape((codes & 15) << (place // (GROUP // 2) * 4), (GROUPS_AT_ONCE, 2, GROUP // 2)), 1)

    group_exists = tl.max(inside.to(tl.int32), 1) > 0
    tl.debug_barrier()  # Threads share the bytes of low bits and exponents, so all must read before any writes.
    tl.store(packed + starts[:, None] + place, (codes >> 4).to(tl.uint8), inside)
    half = tl.arange(0, GROUP // 2)[None, :]
    tl.store(packed + size + starts[:, None] // 2 + half, low_pairs.to(tl.uint8), group_exists[:, None])
    tl.store(packed + size + size // 2 + starts // GROUP, (exponent - LEAST_EXPONENT).to(tl.uint8), group_exists)


@triton.jit
def _write(weight: T, values: T, starts: T, inside: T, size: T, noise: T, seed: T, KIND: constexpr) -> None:
    """Store fp32 values, rounded stochastically with the very noise that `rounding.Rounder` would use."""
    index = starts[:, None] + tl.arange(0, GROUP)[None, :]
    if KIND == FP32:
        tl.store(weight + index, values, inside)
    else:
        period: constexpr = 65536 if KIND == BF16 else 8192  # Two to the number of bits that are dropped.
        drawn = tl.load(noise + ((index + seed) & (period - 1)))
        if KIND != BF16:
            values = tl.minimum(tl.maximum(values, -FP16_MAX), FP16_MAX)
        if KIND == INT12:
            _pack(weight, values, drawn.to(tl.float32) / period, starts, inside, size)
        else:
            rounded = ((values.to(tl.int32, bitcast=True) + drawn) & -period).to(tl.float32, bitcast=True)
            tl.store(weight + index, rounded.to(weight.dtype.element_ty), inside)


@triton.jit
def unpack(packed: T, weight: T, size: T) -> None:
    """Unpack int12 codes to fp16, a stretch to each program."""
    starts, inside = _stretch(tl.program_id(0), size)
    values = _read(packed, starts, inside, size, INT12)
    tl.store(weight + starts[:, None] + tl.arange(0, GROUP)[None, :], values.to(tl.float16), inside)


# The start of every update: the gradient's norm, and from it the factor.


@triton.jit
def _sum(partials: T, count: T) -> T:
    index = tl.arange(0, MOST_TILES)
    return tl.sum(tl.load(partials + index, index < count, 0.0))


@triton.jit
def _gradient_factor(norm: T, scalars: T, max_norm: T) -> T:
    """Return the factor that undoes the loss scale and clips, or zero if the update is skipped.

    `norm` is this gradient's own. `scalars` holds three numbers for the whole step:

        unscale      what undoes the loss scale
        least_norm   the norm to clip by, unless the gradient's own is larger. It is the global norm of this step or of
                     the previous one, or 0 to clip each tensor by its own.
        joint_norm   this step's global norm, which skips the update if it is not finite. It is 0 while unknown.
    """
    unscale = tl.load(scalars)
    least_norm = tl.load(scalars + 1)
    joint_norm = tl.load(scalars + 2)
    factor = unscale / tl.maximum((tl.maximum(norm, least_norm) + NORM_EPSILON) / max_norm, 1.0)
    return tl.where((norm < INFINITY) & (joint_norm < INFINITY), factor, 0.0)


# A norm is a pointer into a shared vector of norms, so its alignment varies. Triton must not recompile for that.
@triton.jit(do_not_specialize=["partials", "norm", "count"])
def norm_and_factor(
    partials: T, scalars: T, steps: T, norm: T, factor: T, max_norm: T, count: T,
    ARE_SQUARES: constexpr, ARE_SCALED: constexpr,
) -> None:  # fmt: skip
    """Fill in the gradient's `norm` and `factor`, and count the step unless it is skipped. One program runs it.

    `partials` is the norm itself, or sums of squares if `ARE_SQUARES`. With `ARE_SCALED`, the gradient that they were
    taken from was still multiplied by the loss scale.
    """
    found = _sum(partials, count)
    if ARE_SQUARES:
        found = tl.sqrt(found)
    if ARE_SCALED:
        found *= tl.load(scalars)
    multiplier = _gradient_factor(found, scalars, max_norm)
    counted = tl.load(steps) + (multiplier > 0).to(tl.float32)
    tl.debug_barrier()  # Every thread must have read the old count.
    tl.store(norm, found)
    tl.store(factor, multiplier)
    tl.store(steps, counted)


# AdamW.


@triton.jit
def _bias_correction(beta: constexpr, steps: T) -> T:
    """Return 1 - beta ** steps, as 1 - exp(x) with x = steps * log(beta). A Taylor series avoids cancelling near 0."""
    x = steps * tl.log(tl.full((), beta, tl.float64)).to(tl.float32)
    return tl.where(x > -0.05, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), 1 - tl.exp(x))


@triton.jit
def _adamw_direction(gradient: T, mean: T, mean_square: T, index: T, inside: T, factor: T, steps: T) -> T:
    """Update the two moving averages, and return the direction of the step."""
    scaled = tl.load(gradient + index, inside, 0).to(tl.float32) * factor
    first = BETA_1 * tl.load(mean + index, inside, 0.0) + (1 - BETA_1) * scaled
    second = BETA_2 * tl.load(mean_square + index, inside, 0.0) + (1 - BETA_2) * scaled * scaled
    tl.store(mean + index, first, inside)
    tl.store(mean_square + index, second, inside)
    return first / _bias_correction(BETA_1, steps) / (tl.sqrt(second / _bias_correction(BETA_2, steps)) + EPSILON)


@triton.jit(do_not_specialize=["seed"])
def adamw(
    gradient: T, factor: T, steps: T, noise: T, weight: T, mean: T, mean_square: T,
    lr: T, decay: T, size: T, seed: T, KIND: constexpr,
) -> None:  # fmt: skip
    """Update the weights and their moments, a stretch to each program."""
    if tl.load(factor) > 0:
        starts, inside = _stretch(tl.program_id(0), size)
        index = starts[:, None] + tl.arange(0, GROUP)[None, :]
        direction = _adamw_direction(gradient, mean, mean_square, index, inside, tl.load(factor), tl.load(steps))
        values = _read(weight, starts, inside, size, KIND) * (1 - lr * decay) - lr * direction
        _write(weight, values, starts, inside, size, noise, seed, KIND)


# 8-bit AdamW, in bitsandbytes' format. A moment is a code's value times the largest magnitude in its block.


@triton.jit
def _decoded(codes: T, scales: T, values_of_codes: T, block: T, index: T, size: T) -> T:
    scale = tl.load(scales + block, block * CODE_BLOCK < size, 0.0)
    values = tl.load(values_of_codes + tl.load(codes + index, index < size, 0).to(tl.int32))
    return tl.where(index < size, values * scale, 0.0)


@triton.jit
def _encode(moments: T, codes: T, scales: T, midpoints: T, block: T, index: T, size: T) -> None:
    """Store each moment's nearest code, which is the number of midpoints between codes that lie below it."""
    scale = tl.max(tl.abs(moments), 1, keep_dims=True)
    shares = moments / tl.where(scale > 0, scale, 1.0)
    code = tl.zeros(moments.shape, tl.int32)
    for bit in tl.static_range(7, -1, -1):  # A binary search.
        code = tl.where(tl.load(midpoints + code + (1 << bit) - 1) < shares, code + (1 << bit), code)
    tl.store(codes + index, code.to(tl.uint8), index < size)
    tl.store(scales + block, scale, block * CODE_BLOCK < size)


@triton.jit(do_not_specialize=["seed"])
def adamw_8bit(
    gradient: T, factor: T, tables: T, noise: T, weight: T, mean_codes: T, square_codes: T, mean_scales: T,
    square_scales: T, lr: T, decay: T, mean_correction: T, square_correction: T, size: T, seed: T, KIND: constexpr,
) -> None:  # fmt: skip
    """Update the weights and their coded moments, a stretch to each program. `tables` is `AdamW8Bit.code_tables`."""
    blocks: constexpr = GROUPS_AT_ONCE * GROUP // CODE_BLOCK
    block = tl.program_id(0).to(tl.int64) * blocks + tl.arange(0, blocks)[:, None]
    index = block * CODE_BLOCK + tl.arange(0, CODE_BLOCK)[None, :]
    multiplier = tl.load(factor)
    scaled = tl.where(multiplier > 0, tl.load(gradient + index, index < size, 0).to(tl.float32), 0.0) * multiplier
    first = BETA_1 * _decoded(mean_codes, mean_scales, tables, block, index, size) + (1 - BETA_1) * scaled
    second = BETA_2 * _decoded(square_codes, square_scales, tables + CODES, block, index, size)
    second += (1 - BETA_2) * scaled * scaled
    tl.debug_barrier()  # The threads of a block share its scales, so all must read before any writes.
    _encode(first, mean_codes, mean_scales, tables + 2 * CODES, block, index, size)
    _encode(second, square_codes, square_scales, tables + 3 * CODES, block, index, size)
    if multiplier > 0:
        direction = first / mean_correction / (tl.sqrt(second / square_correction) + EPSILON)
        starts, inside = _stretch(tl.program_id(0), size)
        values = _read(weight, starts, inside, size, KIND) * (1 - lr * decay)
        values -= lr * tl.reshape(direction, (GROUPS_AT_ONCE, GROUP))
        _write(weight, values, starts, inside, size, noise, seed, KIND)


# Adafactor. With R and C the running mean squares by row and by column, the direction is
# gradient[i, j] * sqrt(mean(R) / (R[i] C[j])), divided by its root mean square if that is over 1. So the gradient is
# read three times, a tile to each program: for its squares, for that root mean square, and to step.


@triton.jit
def _share_of_step(steps: T) -> T:
    """Return the new value's weight in the running means, 1 - beta2, which is steps ** DECAY_EXPONENT."""
    return tl.exp2(DECAY_EXPONENT * tl.log2(steps))


@triton.jit
def _inverse_root(moments: T, index: T, length: T) -> T:
    return tl.rsqrt(tl.maximum(tl.load(moments + index, index < length, 1.0), ADAFACTOR_EPSILON))


@triton.jit
def _root_of_mean_row(row_totals: T, rows: T) -> T:
    """Return sqrt(mean(R)), from the sums that `moments` left for each chunk of R."""
    return tl.sqrt(_sum(row_totals, tl.cdiv(rows, CHUNK)) / rows)


@triton.jit
def _strip(gradient: T, top: T, rows: T, columns: T) -> tuple[T, T, T]:
    """Return the strip of this program's tile that begins at row `top`: its values in fp32, rows and columns."""
    row = top + tl.arange(0, STRIP_ROWS)
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    values = tl.load(gradient + row.to(tl.int64)[:, None] * columns + column[None, :], inside, 0).to(tl.float32)
    return values, row, column


@triton.jit
def squares(gradient: T, by_row: T, by_column: T, by_tile: T, rows: T, columns: T, tile_rows: T) -> None:
    """Add up the squares in each tile: for each of its rows, for each of its columns, and in all."""
    down = tl.program_id(0)
    across = tl.program_id(1)
    sums = tl.zeros((STRIP_ROWS, TILE_COLUMNS), tl.float32)
    for offset in range(0, tile_rows, STRIP_ROWS):
        values, row, _ = _strip(gradient, down * tile_rows + offset, rows, columns)
        sums += values * values
        tl.store(by_row + across * rows + row, tl.sum(values * values, 1), row < rows)
    column = across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    column_sums = tl.sum(sums, 0)
    tl.store(by_column + down * columns + column, column_sums, column < columns)
    tl.store(by_tile + down * tl.num_programs(1) + across, tl.sum(column_sums))


@triton.jit
def _update_means(partials: T, means: T, chunk: T, length: T, parts: T, to_mean_square: T, share: T) -> T:
    """Update one chunk of R or C, and return its sum. `partials` holds `parts` sums of squares for each entry."""
    index = chunk * CHUNK + tl.arange(0, CHUNK)
    total = tl.zeros((CHUNK,), tl.float32)
    for part in range(parts):
        total += tl.load(partials + part * length + index, index < length, 0.0)
    before = tl.load(means + index, index < length, 0.0)
    after = (1 - share) * before + share * (total * to_mean_square + ADAFACTOR_EPSILON)
    tl.store(means + index, after, index < length)
    return tl.sum(tl.where(index < length, after, 0.0))


@triton.jit(do_not_specialize=["tiles_down", "tiles_across"])
def moments(
    by_row: T, by_column: T, factor: T, steps: T, row_moments: T, column_moments: T, row_totals: T,
    rows: T, columns: T, tiles_down: T, tiles_across: T,
) -> None:  # fmt: skip
    """Update R and C. The first programs each take a chunk of R, and the others a chunk of C."""
    multiplier = tl.load(factor)
    chunk = tl.program_id(0)
    row_chunks = tl.cdiv(rows, CHUNK)
    if multiplier > 0:
        share = _share_of_step(tl.load(steps))
        if chunk < row_chunks:
            total = _update_means(
                by_row, row_moments, chunk, rows, tiles_across, multiplier * multiplier / columns, share
            )
            tl.store(row_totals + chunk, total)
        else:
            column_chunk = chunk - row_chunks
            _update_means(
                by_column, column_moments, column_chunk, columns, tiles_down, multiplier * multiplier / rows, share
            )


@triton.jit
def direction_squares(
    gradient: T, factor: T, row_moments: T, column_moments: T, row_totals: T, by_tile: T,
    rows: T, columns: T, tile_rows: T,
) -> None:  # fmt: skip
    """Add up the squares of the direction in each tile."""
    root_of_mean = _root_of_mean_row(row_totals, rows)
    multiplier = tl.load(factor)
    sums = tl.zeros((STRIP_ROWS, TILE_COLUMNS), tl.float32)
    for offset in range(0, tile_rows, STRIP_ROWS):
        values, row, column = _strip(gradient, tl.program_id(0) * tile_rows + offset, rows, columns)
        values = values * multiplier * _inverse_root(column_moments, column, columns)[None, :]
        values *= (_inverse_root(row_moments, row, rows) * root_of_mean)[:, None]
        sums += values * values
    tl.store(by_tile + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.sum(tl.sum(sums, 0)))


@triton.jit(do_not_specialize=["seed"])
def adafactor(
    gradient: T, factor: T, row_moments: T, column_moments: T, row_totals: T, by_tile: T, noise: T, weight: T,
    lr: T, decay: T, rows: T, columns: T, tile_rows: T, size: T, seed: T, KIND: constexpr,
) -> None:  # fmt: skip
    """Update the weights of each tile."""
    multiplier = tl.load(factor)
    if multiplier > 0:
        rms = tl.sqrt(_sum(by_tile, tl.num_programs(0) * tl.num_programs(1)) / size)
        rate = lr * _root_of_mean_row(row_totals, rows) / tl.maximum(rms, 1.0)
        # `_read` and `_write` want one group in each row of their values, so a strip's row is spread over several.
        groups_in_a_row: constexpr = TILE_COLUMNS // GROUP
        group = tl.arange(0, GROUPS_AT_ONCE)
        place = tl.arange(0, GROUP)[None, :]
        left = tl.program_id(1) * TILE_COLUMNS + group % groups_in_a_row * GROUP
        column_factors = _inverse_root(column_moments, left[:, None] + place, columns)
        for offset in range(0, tile_rows, STRIP_ROWS):
            row = tl.program_id(0) * tile_rows + offset + group // groups_in_a_row
            starts = row.to(tl.int64) * columns + left
            inside = (row < rows)[:, None] & (left[:, None] + place < columns)
            change = tl.load(gradient + starts[:, None] + place, inside, 0).to(tl.float32) * multiplier * column_factors
            change *= (_inverse_root(row_moments, row, rows) * rate)[:, None]
            values = _read(weight, starts, inside, size, KIND) * (1 - lr * decay) - change
            _write(weight, values, starts, inside, size, noise, seed, KIND)


# Small tensors. One program walks over all the stretches of its tensor, several times.


@triton.jit
def _small_norm(gradient: T, size: T, stretches: T) -> T:
    sums = tl.zeros((GROUPS_AT_ONCE, GROUP), tl.float32)
    for number in range(stretches):
        # In Triton's interpreter `number` is a Python int, which lacks `.to`. Adding it to a zero makes it a tensor.
        starts, inside = _stretch(tl.zeros((), tl.int32) + number, size)
        values = tl.load(gradient + starts[:, None] + tl.arange(0, GROUP)[None, :], inside, 0).to(tl.float32)
        sums += values * values
    return tl.sqrt(tl.sum(tl.sum(sums, 1)))


@triton.jit
def _update_vector_means(gradient: T, mean_square: T, multiplier: T, steps: T, size: T, stretches: T) -> T:
    """Update Adafactor's mean squares of a vector, and return the root mean square of its direction."""
    share = _share_of_step(steps)
    sums = tl.zeros((GROUPS_AT_ONCE, GROUP), tl.float32)
    for number in range(stretches):
        starts, inside = _stretch(tl.zeros((), tl.int32) + number, size)
        index = starts[:, None] + tl.arange(0, GROUP)[None, :]
        values = tl.load(gradient + index, inside, 0).to(tl.float32) * multiplier
        after = (1 - share) * tl.load(mean_square + index, inside, 0.0) + share * (values * values + ADAFACTOR_EPSILON)
        tl.store(mean_square + index, after, inside)
        sums += values * values / tl.maximum(after, ADAFACTOR_EPSILON)
    return tl.sqrt(tl.sum(tl.sum(sums, 1)) / size)


@triton.jit
def small(table: T, scalars: T, noise: T, lr: T, decay: T, max_norm: T, IS_ADAMW: constexpr, KIND: constexpr) -> None:
    """Give each program the whole update of one tensor, whose addresses and numbers are its row of the table.

    `KIND` is never INT12: a packed weight takes the kernels above, however small it is.
    """
    dtype: constexpr = tl.float32 if KIND == FP32 else tl.float16 if KIND == FP16 else tl.bfloat16
    to_fp32: constexpr = tl.pointer_type(tl.float32)
    row = table + tl.program_id(0) * TABLE_COLUMNS
    gradient = tl.load(row).to(tl.pointer_type(dtype))
    weight = tl.load(row + 1).to(tl.pointer_type(dtype))
    norm = tl.load(row + 2).to(to_fp32)
    steps = tl.load(row + 3).to(to_fp32)
    mean = tl.load(row + 4).to(to_fp32)
    mean_square = tl.load(row + 5).to(to_fp32)
    size = tl.load(row + 6)
    seed = tl.load(row + 7)
    is_matrix = tl.load(row + 8)  # 1 or 0. Only matrices decay.
    stretches = tl.cdiv(size, GROUPS_AT_ONCE * GROUP).to(tl.int32)

    found = _small_norm(gradient, size, stretches) * tl.load(scalars)
    multiplier = _gradient_factor(found, scalars, max_norm)
    count = tl.load(steps) + 1
    tl.debug_barrier()  # Every thread must have read the old count.
    tl.store(norm, found)
    if multiplier > 0:
        tl.store(steps, count)
        rate = lr
        if not IS_ADAMW:
            rms = _update_vector_means(gradient, mean_square, multiplier, count, size, stretches)
            rate = lr / tl.maximum(rms, 1.0)
            tl.debug_barrier()  # The mean squares are read again below, perhaps by other threads.
        for number in range(stretches):
            starts, inside = _stretch(tl.zeros((), tl.int32) + number, size)
            index = starts[:, None] + tl.arange(0, GROUP)[None, :]
            if IS_ADAMW:
                direction = _adamw_direction(gradient, mean, mean_square, index, inside, multiplier, count)
            else:
                direction = tl.load(gradient + index, inside, 0).to(tl.float32) * multiplier
                direction *= _inverse_root(mean_square, index, size)
            values = _read(weight, starts, inside, size, KIND) * (1 - lr * decay * is_matrix) - rate * direction
            _write(weight, values, starts, inside, size, noise, seed, KIND)
