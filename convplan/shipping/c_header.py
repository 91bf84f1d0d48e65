"""Writes the header that declares a C object's functions, and describes its sizes and tensors."""

from __future__ import annotations

import string
from collections.abc import Sequence

from convplan.codegen.ir.sizes import ranges_in, substituted
from convplan.codegen.standalone.driver import MESSAGES, Code
from convplan.shipping.program import CPass, CProgram, CTensor, function_ending

_PLAIN = frozenset(
    f"{string.ascii_letters}{string.digits} _.,:;+-=%()[]<>".encode()
)  # these can end no string or comment

_HEADER = string.Template("""\
/* Written by convplan, with ${name}.o and ${name}.weights. Link the object with -lpthread -lm.
   It is for ${triple}, on a processor with: ${features}. */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ${name} ${name};

/* What the functions return. */
enum {
${codes}
};
const char *${name}_error(int code);

/* Reads the weights and starts the threads: `threads` of them with the caller, but at most ${NAME}_THREADS, which
   is also what 0 stands for. On an error, *result is null. */
#define ${NAME}_THREADS ${threads}
int ${name}_open(const char *weights_file, int threads, struct ${name} **result);
/* Ends the threads and frees all memory. No call on the handle may be under way. */
void ${name}_close(${name} *handle);

/* The entries of `sizes`, in order. Where there are none, `sizes` may be null. */
typedef struct {
    const char *name;
    int64_t least, most, multiple_of;
} ${name}_size;
#define ${NAME}_SIZES ${size_count}
static inline const ${name}_size *${name}_sizes(void) {
    static const ${name}_size sizes[] = {
${sizes}        {NULL, 0, 0, 0}};
    return sizes;
}

typedef struct {
    int number;
    const char *name, *type, *layout;
    int rank;
} ${name}_tensor;
#define ${NAME}_MOST_RANK ${most_rank}
/* Gives a tensor's `rank` sizes, and the bytes of its memory. Either result may be null. */
int ${name}_shape(const int64_t *sizes, const ${name}_tensor *tensor, int64_t *shape, int64_t *bytes);

/* Each function below runs one pass. `inputs` and `outputs` have an address for each tensor of its two lists, and no
   output may overlap another tensor. Calls on one handle take turns. Every list ends with a null name. */
${passes}
#ifdef __cplusplus
}
#endif
#endif
""")
_LIST = string.Template("""\
#define ${macro} ${count}
static inline const ${name}_tensor *${function}(void) {
    static const ${name}_tensor tensors[] = {
${rows}        {-1, NULL, NULL, NULL, 0}};
    return tensors;
}
""")


def header(name: str, program: CProgram) -> str:
    sizes = []
    for each in program.sizes:
        is_free = any(size.size == each.formula for size in ranges_in(each.formula))
        remark = "" if is_free else f" /* must be {_escaped(in_words(each.formula, program))} */"
        sizes.append(f'        {{"{_escaped(each.name)}", {each.least}, {each.most}, {each.multiple_of}}},{remark}\n')
    return _HEADER.substitute(
        name=name,
        NAME=name.upper(),
        triple=program.target.triple,
        features=", ".join(sorted(program.target.features)),
        codes=",\n".join(f"    {name.upper()}_{code.name} = {code.value} /* {MESSAGES[code]} */" for code in Code),
        threads=program.threads,
        size_count=len(program.sizes),
        sizes="".join(sizes),
        most_rank=max(1, *(len(each.shape) for each in program.tensors)),
        passes="".join(_pass(name, pass_name, each, program) for pass_name, each in program.passes.items()),
    )


def in_words(size: int, program: CProgram) -> str:
    """A size as a formula of the entries of `sizes`."""
    names = {each.formula: each.name for each in reversed(program.sizes)}
    renamed = {each.name: each._replace(name=names[each.size]).size for each in ranges_in(size)}
    return str(substituted(size, renamed))


def _pass(name: str, pass_name: str, whole: CPass, program: CProgram) -> str:
    prefix = name if pass_name == "fwd" else f"{name}_{pass_name}"
    lists = [
        _LIST.substitute(
            name=name,
            macro=f"{prefix}_{side}".upper(),
            function=f"{prefix}_{side}",
            count=len(tensors),
            rows=_rows(tensors, program),
        )
        for side, tensors in {"inputs": whole.inputs, "outputs": whole.outputs}.items()
    ]
    parameters = f"{name} *handle, const int64_t *sizes, const void *const *inputs, void *const *outputs"
    return f"\nint {name}_{function_ending(pass_name)}({parameters});\n{''.join(lists)}"


def _rows(tensors: Sequence[CTensor], program: CProgram) -> str:
    rows, numbered = [], program.tensors
    for each in tensors:
        texts = ", ".join(f'"{_escaped(text)}"' for text in (each.name, each.dtype, each.layout))
        shape = ", ".join(in_words(size, program) for size in each.shape).replace(" * ", " x ").replace("//", "div")
        rows.append(f"        {{{numbered.index(each)}, {texts}, {len(each.shape)}}}, /* [{_escaped(shape)}] */\n")
    return "".join(rows)


def _escaped(text: str) -> str:
    return "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text.encode(errors="backslashreplace"))
