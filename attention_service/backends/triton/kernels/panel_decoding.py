"""Decodes runs of a panel in registers, with one function for each layout of panel_layouts.py.

The arguments `panel`, `lane` and `run` broadcast to any shape, and each element stands for one run
of one row. The result is four tuples of tensors in that shape, in which the weight of column j of
the run, in group g, is

    codes[j] * gains[j] * scales[g] + biases[g]

No code is converted to a float, which GPUs do at as little as an eighth of their usual rate. A
word is only masked, and what is left is read as a subnormal float. That is the code times
2 ** (position - 149), exactly, and arithmetic on it runs at full speed. The gain, a constant,
brings it to the code times 2 ** -59, and the scale holds the rest.
"""

import triton
import triton.language as tl

from attention_service.memory.panel_layouts import LINE_BYTES, PANEL_ROWS

_ROWS = tl.constexpr(PANEL_ROWS)
_LINE_BYTES = tl.constexpr(LINE_BYTES)
_EACH_BYTE = tl.constexpr(0x01010101)
# An input times a gain must be finite, and its product with a code normal. This allows inputs
# from 2 ** -67 to 2 ** 38.
_GAIN_EXPONENT = tl.constexpr(90)
_SCALE_UNIT = tl.constexpr(2.0 ** (149 - 90))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _load(field: tl.tensor, lane: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(field.to(tl.pointer_type(TYPE)) + lane)


@triton.jit
def _float(field: tl.tensor, lane: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(field.to(tl.pointer_type(TYPE)) + lane).to(tl.float32)


@triton.jit
def _fp8(field: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """By way of f16, since older GPUs have no such type."""
    code = _load(field, lane, tl.uint8).to(tl.uint32)
    bits = ((code & 0x7F) << 7) | ((code & 0x80) << 8)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _lines(start: tl.tensor, lane: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    words: tl.tuple = ()
    for line in tl.static_range(COUNT):
        words += (tl.load(start.to(tl.pointer_type(tl.uint32)) + line * _ROWS + lane),)
    return words


@triton.jit
def _moved(word: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    """Shifts bit FROM to bit TO."""
    return word >> (FROM - TO) if FROM >= TO else word << (TO - FROM)


@triton.jit
def _quad(word: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr) -> tl.tuple:
    """The codes and gains of four columns, which lie at bit AT of the word's bytes."""
    MASK: tl.constexpr = ((1 << BITS) - 1) << AT
    GAIN: tl.constexpr = 2.0 ** (_GAIN_EXPONENT - AT)
    codes = (
        (word & MASK).to(tl.float32, bitcast=True),
        (word & (MASK << 8)).to(tl.float32, bitcast=True),
        (word & (MASK << 16)).to(tl.float32, bitcast=True),
        ((word >> 24) & MASK).to(tl.float32, bitcast=True),  # in place, it would be an exponent
    )
    return codes, (GAIN, GAIN / 2**8, GAIN / 2**16, GAIN)


@triton.jit
def _plane_quad(words: tl.tuple, QUAD: tl.constexpr, BITS: tl.constexpr) -> tl.tuple:
    LOW: tl.constexpr = 4 if BITS >= 4 else 2
    HIGH: tl.constexpr = BITS - LOW
    low = words[QUAD * LOW // 8]
    LOW_AT: tl.constexpr = QUAD * LOW % 8
    if HIGH == 0:
        quad = _quad(low, LOW_AT, BITS)
    else:
        high = _moved(words[LOW + QUAD * HIGH // 8], QUAD * HIGH % 8, LOW)
        # A choice of bits is one instruction. `_quad` masks whatever lies above the code.
        MASK: tl.constexpr = _EACH_BYTE * ((1 << LOW) - 1)
        quad = _quad(((low >> LOW_AT) & MASK) | (high & (0xFFFFFFFF - MASK)), 0, BITS)
    return quad


@triton.jit
def _pick_bytes(first: tl.tensor, second: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Each of the four lowest nibbles of `choices`, from 0 to 7, picks a byte of the two words."""
    if _INTERPRETED:
        eight = first.to(tl.uint64) | (second.to(tl.uint64) << 32)
        picked = tl.zeros_like(choices)
        for byte in tl.static_range(4):
            choice = (choices >> (4 * byte)) & 15
            picked |= ((eight >> (8 * choice)) & 255).to(tl.uint32) << (8 * byte)
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, choices], tl.uint32, True, 1
        )
    return picked


@triton.jit
def _codebook_line(word: tl.tensor, book: tl.tuple) -> tl.tuple:
    """The codes and gains of two quads. `book` is the sixteen codes, as four words."""
    within_half = word & 0x77777777
    halves = ((word >> 1) & 0x44444444) | 0x32103210
    found: tl.tuple = ()  # a byte for each nibble of the word
    for part in tl.static_range(2):
        choices = within_half >> (16 * part)
        lower = _pick_bytes(book[0], book[1], choices)
        upper = _pick_bytes(book[2], book[3], choices)
        found += (_pick_bytes(lower, upper, halves >> (16 * part)),)
    front, byte_gains = _quad(found[0], 0, 8)
    back, _ = _quad(found[1], 0, 8)
    codes: tl.tuple = ()
    gains: tl.tuple = ()
    for quad in tl.static_range(2):  # their columns take turns
        codes += (front[quad], front[quad + 2], back[quad], back[quad + 2])
        gains += (byte_gains[quad], byte_gains[quad + 2], byte_gains[quad], byte_gains[quad + 2])
    return codes, gains


@triton.jit
def _run_codes(start: tl.tensor, lane: tl.tensor, table: tl.tensor, L: tl.constexpr) -> tl.tuple:
    words = _lines(start, lane, L.lines)
    codes: tl.tuple = ()
    gains: tl.tuple = ()
    if L.codes == "codebook":
        book: tl.tuple = ()
        for part in tl.static_range(4):
            book += (_load(table, part, tl.uint32),)
    for step in tl.static_range(4 if L.codes == "codebook" else 8):
        if L.codes == "codebook":
            more_codes, more_gains = _codebook_line(words[step], book)
        elif L.codes == "signs":
            more_codes, more_gains = _quad(_moved(words[0], step, 1) & (2 * _EACH_BYTE), 0, 2)
        elif L.codes == "bytes":
            more_codes, more_gains = _quad(words[step] ^ (_EACH_BYTE * L.zero), 0, 8)
        else:
            more_codes, more_gains = _plane_quad(words, step, L.lines)
        codes += more_codes
        gains += more_gains
    return codes, gains


@triton.jit
def _block32(block: tl.tensor, lane: tl.tensor, table: tl.tensor, L: tl.constexpr) -> tl.tuple:
    codes, gains = _run_codes(block, lane, table, L)
    if L.exponent_scales:
        exponent = _load(block + L.scales_at, lane, tl.uint8).to(tl.uint32)
        # Bits of zero would be 0.0, so the least exponent is a subnormal number.
        scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True) * 0.5
    else:
        scale = _float(block + L.scales_at, lane, tl.float16)
    bias = _float(block + L.biases_at, lane, tl.float16) if L.biases_at else scale * -L.zero
    return codes, gains, (scale * _SCALE_UNIT,), (bias,)


@triton.jit
def _runs(
    block: tl.tensor, lane: tl.tensor, run: tl.tensor, table: tl.tensor, L: tl.constexpr
) -> tl.tuple:
    codes, gains = _run_codes(block + run * (L.lines * _LINE_BYTES), lane, table, L)
    scales: tl.tuple = ()
    biases: tl.tuple = ()
    for group in tl.static_range(2 if L.fp8_scales else 1):
        if L.fp8_scales:
            scale = _fp8(block + L.scales_at + (2 * run + group) * _ROWS, lane) * 0.5
        else:
            scale = _float(block + L.scales_at, lane, tl.float16)
        scales += (scale * _SCALE_UNIT,)
        biases += (scale * -L.zero,)
    return codes, gains, scales, biases


@triton.jit
def _group_values(field: tl.tensor, lane: tl.tensor, run: tl.tensor, L: tl.constexpr) -> tl.tuple:
    if L.group_bits == 4:
        both = _load(field + run * _ROWS, lane, tl.uint8)
        values: tl.tuple = ((both & 15).to(tl.float32), (both >> 4).to(tl.float32))
    else:
        values = ()
        for group in tl.static_range(tl.constexpr(L.groups)):
            values += (_float(field + (run * L.groups + group) * _ROWS, lane, tl.int8),)
    return values


@triton.jit
def _block256(
    block: tl.tensor, lane: tl.tensor, run: tl.tensor, table: tl.tensor, L: tl.constexpr
) -> tl.tuple:
    codes, gains = _run_codes(block + run * (L.lines * _LINE_BYTES), lane, table, L)
    scale = _float(block + L.scales_at, lane, tl.float16)
    group_scales = _group_values(block + L.group_scales_at, lane, run, L)
    if L.group_mins_at:
        bias_scale = -_float(block + L.min_scales_at, lane, tl.float16)
        group_biases = _group_values(block + L.group_mins_at, lane, run, L)
    else:
        bias_scale = scale * -L.zero
        group_biases = group_scales
    scales: tl.tuple = ()
    biases: tl.tuple = ()
    for group in tl.static_range(tl.constexpr(L.groups)):
        scales += (scale * _SCALE_UNIT * group_scales[group],)
        biases += (bias_scale * group_biases[group],)
    return codes, gains, scales, biases


@triton.jit
def _spare_and_signs(
    block: tl.tensor, lane: tl.tensor, run: tl.tensor, last_line: tl.tensor, L: tl.constexpr
) -> tl.tuple:
    """A grid's spare word, and its signs as a sign line holds them when it has them all."""
    spare = tl.zeros_like(last_line)
    for byte in tl.static_range(tl.constexpr(L.spare_bytes)):
        field = block + L.spare_at + (run * L.spare_bytes + byte) * _ROWS
        spare |= _load(field, lane, tl.uint8).to(tl.uint32) << (8 * byte)
    if L.signs == "run":
        signs = ((spare >> L.signs_bit) & 1) * 0xFFFFFFFF
    elif L.signs == "octet":
        signs = ((spare >> L.signs_bit) & 15) * 0x11111111
    elif L.signs == "even_octet":
        spare |= (last_line >> 28) << (8 * L.spare_bytes)
        signs = last_line & 0x0FFFFFFF
        parity = signs ^ (signs << 16)
        parity ^= parity << 8
        signs |= (parity ^ (parity << 4)) & 0xF0000000
    else:
        signs = last_line
    return spare, signs


@triton.jit
def _grid_entry(
    words: tl.tuple, spare: tl.tensor, table: tl.tensor, NUMBER: tl.constexpr, L: tl.constexpr
) -> tl.tuple:
    """The words of one of a run's table entries, with a quad in each."""
    index = (words[NUMBER // 4] >> (NUMBER % 2 * 16 + NUMBER // 2 % 2 * 8)) & 255
    if L.high_bits:
        AT: tl.constexpr = (NUMBER % 2 * (16 // L.width) + NUMBER // 2) * L.high_bits
        index |= _moved(spare, AT, 8) & (((1 << L.high_bits) - 1) << 8)
    if L.width == 8:
        both = _load(table, index.to(tl.int32), tl.uint64)
        entry: tl.tuple = (both.to(tl.uint32), (both >> 32).to(tl.uint32))
    else:
        entry = (_load(table, index.to(tl.int32), tl.uint32),)
    return entry


@triton.jit
def _grid(
    block: tl.tensor, lane: tl.tensor, run: tl.tensor, table: tl.tensor, L: tl.constexpr
) -> tl.tuple:
    words = _lines(block + run * (L.lines * _LINE_BYTES), lane, L.lines)
    spare, signs = _spare_and_signs(block, lane, run, words[L.lines - 1], L)
    quads: tl.tuple = ()
    for number in tl.static_range(tl.constexpr(32 // L.width)):
        quads += _grid_entry(words, spare, table, number, L)

    codes: tl.tuple = ()
    gains: tl.tuple = ()
    for quad in tl.static_range(8):
        sign = (signs >> (quad // 2 + quad % 2 * 4)) & _EACH_BYTE
        if L.signs == "run" or L.signs == "octet":
            word = quads[quad] - 2 * sign
        else:
            word = (quads[quad] ^ (sign * 127)) + sign  # 64 + weight becomes 64 - weight
        more_codes, more_gains = _quad(word, 0, 7)
        codes += more_codes
        gains += more_gains

    block_scale = _float(block + L.scales_at, lane, tl.float16) * L.factor
    scales: tl.tuple = ()
    biases: tl.tuple = ()
    for group in tl.static_range(tl.constexpr(L.groups)):
        stored = (spare >> (L.group_scales_bit + group * L.group_bits)) & ((1 << L.group_bits) - 1)
        scale = block_scale * (2 * stored + 1).to(tl.float32)
        scales += (scale * _SCALE_UNIT,)
        biases += (scale * -L.zero,)
    return codes, gains, scales, biases


@triton.jit
def decode_runs(
    panel: tl.tensor, lane: tl.tensor, run: tl.tensor, table: tl.tensor, L: tl.constexpr
) -> tl.tuple:
    """`lane` is a row within its panel, and `run` counts along the whole row."""
    if L.family == "block32":
        decoded = _block32(panel + run * L.block_bytes, lane, table, L)
    elif L.family == "runs":
        RUNS: tl.constexpr = L.block_columns // 32
        decoded = _runs(panel + run // RUNS * L.block_bytes, lane, run % RUNS, table, L)
    elif L.family == "block256":
        decoded = _block256(panel + (run >> 3) * L.block_bytes, lane, run & 7, table, L)
    else:
        decoded = _grid(panel + (run >> 3) * L.block_bytes, lane, run & 7, table, L)
    return decoded


@triton.jit
def decode_floats(
    panel: tl.tensor, lane: tl.tensor, column: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Unquantised weights have no runs, so this gives the values of single columns."""
    block = panel + column * L.block_bytes
    if L.scalar == "f32":
        values = _load(block, lane, tl.float32)
    elif L.scalar == "f8":
        values = _fp8(block, lane)
    elif L.scalar == "f16":
        values = _float(block, lane, tl.float16)
    else:
        values = _float(block, lane, tl.bfloat16)
    return values
