"""Rewrites IR for AVX-512, VNNI and AMX so that any host can run it.

Each special instruction becomes a call to plain IR of the same meaning, and LLVM splits the wide vectors by itself.
Tile registers live on the stack of each stage's function. Where hardware would fault, `FAULTS` is counted up.
"""

import ctypes
import re

from convplan.codegen.cpu.builder import LlvmModule, LlvmValue, bits_of

FAULTS = ctypes.c_int64()

_STATE_BYTES = 64 + 8 * 1024  # the configuration, then the tiles
# The kind of the operands, and whether each is signed.
_DOTS = {
    "dpbf16ps": ("i16", None, None),
    "dpbusd": ("i8", False, True),
    "dpbsud": ("i8", True, False),
    "dpbssd": ("i8", True, True),
    "dpbuud": ("i8", False, False),
    "dpwssd": ("i16", True, True),
    "pmadd": ("i16", True, True),
}


def modelled(ir):
    ir = re.sub(r'call (<[^>]+>) asm sideeffect "", "=v,0"\((.*)\)', r"freeze \2", ir).replace("bfloat", "i16")
    declared = re.findall(r"declare (.+) @llvm\.x86\.([\w.]+)\((.*)\)", ir)
    ir = re.sub(r"declare .+ @llvm\.x86\..*", "", ir)
    if "ldtilecfg" in ir or "tilezero" in ir:
        start = f"entry:\n  %tiles = alloca [{_STATE_BYTES} x i8], align 64\n  store i8 0, ptr %tiles"
        ir = ir.replace("entry:", start).replace("ret void", "call void @model.leave(ptr %tiles)\n  ret void")
        ir = re.sub(r"(call void @llvm\.x86\.\w+\()(\))?", lambda m: f"{m[1]}ptr %tiles{m[2] or ', '}", ir)
        declared.append(("void", "leave", ""))
    module, texts = LlvmModule(), []
    for returned, name, parameters in declared:
        types = re.findall(r"<\d+ x \w+>|\w+", parameters)
        if returned == "void":
            fn = module.function(f"model.{name}", "ptr", *types)
            _TILE_INSTRUCTIONS.get(name, _tile_dot)(*fn.arguments)
            texts.append(str(fn))
        else:
            texts.append(_vector_dot(module.function(f"model.{name}"), types))
    return "\n".join([ir.replace("@llvm.x86.", "@model."), *filter(None, module.declarations.values()), *texts])


def _dot_of(fn):
    return next(spec for name, spec in _DOTS.items() if name in fn.name)


def _dot(total, a, b):
    """Each lane of `total` gains the products of its own 32 bits of `a` and `b`."""
    kind, *signs = _dot_of(total.fn)
    depth = 32 // bits_of(kind)
    for i in range(depth):
        left, right = (
            (part.to("i32", False) << 16).bitcast("f32") if signed is None else part.to("i32", signed)
            for part, signed in zip((v.shuffle(range(i, v.lanes, depth)) for v in (a, b)), signs, strict=True)
        )
        total = total + left * right
    return total


def _vector_dot(fn, types):
    shapes = (name.strip("<>").replace("float", "f32").split(" x ") for name in types)
    fn.arguments = [LlvmValue(fn, kind, int(lanes), f"%argument{i}") for i, (lanes, kind) in enumerate(shapes)]
    *total, a, b = fn.arguments
    result = _dot(total[0] if total else fn.constant("i32", 0, a.lanes // 2), a, b)
    return str(fn).replace("define void", f"define {result.type}").replace("ret void", f"ret {result}")


def _require(condition):
    fn = condition.fn
    with fn.when(condition.eq(0)):
        fn.emit("i64", 0, f"atomicrmw add ptr inttoptr (i64 {ctypes.addressof(FAULTS)} to ptr), i64 1 seq_cst")


def _shape(state, tile):
    """(rows, bytes in a row)"""
    tile = tile.to("i64")
    return state.at(tile + 48).load("i8").to("i64", False), state.at(tile * 2 + 16).load("i16").to("i64", False)


def _tile(state, tile):
    """(address, rows, bytes in a row) of a tile that must have been configured."""
    rows, size = _shape(state, tile)
    _require(state.load("i8").eq(1) & tile.below(8) & (rows > 0) & (size & 3).eq(0))
    return state.at(tile.to("i64") * 1024 + 64), rows, size


def _load_configuration(state, source):
    fn = state.fn
    state.store(source.load("i8", 64))
    _require(state.load("i8").eq(1))
    for reserved in (*range(1, 16), *range(32, 48), *range(56, 64)):
        _require(state.at(reserved).load("i8").eq(0))
    with fn.loop(8) as tiles:
        rows, size = _shape(state, tiles.index)
        _require((rows <= 16) & (size <= 64) & rows.eq(0).eq(size.eq(0)))
    with fn.loop(8 * 16) as rows:  # hardware leaves zeros, which nothing should count on
        state.at(rows.index * 64 + 64).store(fn.constant("i8", -1, 64))


def _zero(state, tile):
    address = _tile(state, tile)[0]
    with state.fn.loop(16) as rows:
        address.at(rows.index * 64).store(state.fn.constant("i8", 0, 64))


def _move(state, tile, memory, stride):
    fn, (address, rows, size) = state.fn, _tile(state, tile)
    with fn.loop(rows) as row, fn.loop(size / 4) as word:
        ends = address.at(row.index * 64 + word.index * 4), memory.at(row.index * stride + word.index * 4)
        to, source = ends if "load" in fn.name else reversed(ends)
        to.store(source.load("i32"))


def _tile_dot(state, *tiles):
    fn, kind = state.fn, _dot_of(state.fn)[0]
    (sums, rows, size), (a, a_rows, a_size), (b, b_rows, b_size) = (_tile(state, tile) for tile in tiles)
    _require(tiles[0].ne(tiles[1]) & tiles[0].ne(tiles[2]) & tiles[1].ne(tiles[2]))
    _require(rows.eq(a_rows) & size.eq(b_size) & a_size.eq(b_rows * 4))
    elements = 512 // bits_of(kind)
    with fn.loop(rows) as m, fn.loop(b_rows) as k:
        row = sums.at(m.index * 64)
        word = a.at(m.index * 64 + k.index * 4).load("i32").splat(16).bitcast(kind, elements)
        row.store(
            _dot(row.load("f32" if "bf16" in fn.name else "i32", 16), word, b.at(k.index * 64).load(kind, elements))
        )


_TILE_INSTRUCTIONS = {
    "ldtilecfg": _load_configuration,
    "tilerelease": lambda state: state.store(state.fn.constant("i8", 0)),
    "leave": lambda state: _require(state.load("i8").eq(0)),
    "tilezero": _zero,
    "tileloadd64": _move,
    "tilestored64": _move,
}
