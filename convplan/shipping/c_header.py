"""Writes the header that declares a C object's functions, and describes its sizes and tensors."""

from __future__ import annotations

import string
from collections.abc import Sequence

from convplan.codegen.ir.sizes import ranges_in, substituted, varies
from convplan.codegen.standalone.driver import MESSAGES, Code
from convplan.native.program import NativePass, NativeProgram, NativeTensor, function_ending
from convplan.network.running.stream_image import LONGEST_CHUNK

# These can end no string or comment.
_PLAIN = frozenset(f"{string.ascii_letters}{string.digits} _.,:;+-=%()[]<>".encode())

_HEADER = string.Template("""\
/* Written by convplan, with ${name}.o and ${name}.weights. Link the object with -lpthread -lm.
   It is for ${triple}, on a processor with: ${features}. */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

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
${passes}${stream}
#ifdef __cplusplus
}
#endif
#endif
""")
_STREAM = string.Template("""
/* One signal on its way through the model. Any number of streams can use one handle. ${name}_push gives ${name}_run
   its sizes, and the stream's state as one more output. */
typedef struct {
    int64_t past; /* the length of the signal so far. Set it to 0 to drop the signal */
    void *state;
} ${name}_stream;
#define ${NAME}_STATE_BYTES ${state_bytes}
#define ${NAME}_LONGEST_CHUNK ${longest}
#define ${NAME}_FINISH (-1) /* the length that ends a signal. The next push begins a new one */

static inline int ${name}_stream_open(${name}_stream *stream) {
    if (!stream) return ${NAME}_BAD_ARGUMENT;
    stream->past = 0;
    stream->state = malloc(${NAME}_STATE_BYTES);
    return stream->state ? ${NAME}_OK : ${NAME}_NO_MEMORY;
}

static inline void ${name}_stream_close(${name}_stream *stream) {
    if (!stream) return;
    free(stream->state);
    stream->state = NULL;
}

/* As ${name}_shape, for an input or an output of the next push. */
static inline int ${name}_push_shape(
    const ${name}_stream *stream, int64_t length, const ${name}_tensor *tensor, int64_t *shape, int64_t *bytes) {
    if (!stream) return ${NAME}_BAD_ARGUMENT;
    const int64_t sizes[] = {stream->past, length == ${NAME}_FINISH ? 0 : length, length == ${NAME}_FINISH};
    return ${name}_shape(sizes, tensor, shape, bytes);
}

/* Takes the next `length` of the signal, and writes the results that it decides. An empty tensor may be null. */
static inline int ${name}_push(
    ${name} *handle, ${name}_stream *stream, int64_t length, const void *const *inputs, void *const *outputs) {
    if (!stream || !stream->state) return ${NAME}_BAD_ARGUMENT;
    const int64_t sizes[] = {stream->past, length == ${NAME}_FINISH ? 0 : length, length == ${NAME}_FINISH};
    const void *read[${NAME}_INPUTS];
    void *written[${NAME}_OUTPUTS + 1];
    int64_t bytes = 0;
    int number, code;
    for (number = 0; number < ${NAME}_INPUTS; number++) {
        read[number] = inputs ? inputs[number] : NULL;
        if (read[number]) continue;
        if ((code = ${name}_shape(sizes, ${name}_inputs() + number, NULL, &bytes))) return code;
        if (!bytes) read[number] = stream->state;
    }
    for (number = 0; number < ${NAME}_OUTPUTS; number++) {
        written[number] = outputs ? outputs[number] : NULL;
        if (written[number]) continue;
        if ((code = ${name}_shape(sizes, ${name}_outputs() + number, NULL, &bytes))) return code;
        if (!bytes) written[number] = stream->state;
    }
    written[${NAME}_OUTPUTS] = stream->state;
    code = ${name}_run(handle, sizes, read, written);
    if (code == ${NAME}_OK) stream->past = length == ${NAME}_FINISH ? 0 : stream->past + length;
    return code;
}
""")
_LIST = string.Template("""\
#define ${macro} ${count}
static inline const ${name}_tensor *${function}(void) {
    static const ${name}_tensor tensors[] = {
${rows}        {-1, NULL, NULL, NULL, 0}};
    return tensors;
}
""")


def header(name: str, program: NativeProgram) -> str:
    sizes = []
    for each in program.sizes:
        is_free = any(size.size == each.formula for size in ranges_in(each.formula))
        remark = "" if is_free else f" /* must be {_escaped(_in_words(each.formula, program))} */"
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
        stream=_stream(name, program) if program.stream else "",
    )


def _stream(name: str, program: NativeProgram) -> str:
    state = program.passes["fwd"].outputs[-1]
    return _STREAM.substitute(name=name, NAME=name.upper(), state_bytes=state.bytes, longest=LONGEST_CHUNK)


def _in_words(size: int, program: NativeProgram) -> str:
    """A size as a formula of the entries of `sizes`."""
    if program.stream and varies(size) and size not in [each.formula for each in program.sizes]:
        return "varies"
    names = {each.formula: each.name for each in reversed(program.sizes)}
    renamed = {each.name: each._replace(name=names[each.size]).size for each in ranges_in(size)}
    return str(substituted(size, renamed))


def _pass(name: str, pass_name: str, whole: NativePass, program: NativeProgram) -> str:
    prefix = name if pass_name == "fwd" else f"{name}_{pass_name}"
    outputs = whole.outputs[:-1] if program.stream else whole.outputs  # without its state
    lists = [
        _LIST.substitute(
            name=name,
            macro=f"{prefix}_{side}".upper(),
            function=f"{prefix}_{side}",
            count=len(tensors),
            rows=_rows(tensors, program),
        )
        for side, tensors in {"inputs": whole.inputs, "outputs": outputs}.items()
    ]
    parameters = f"{name} *handle, const int64_t *sizes, const void *const *inputs, void *const *outputs"
    return f"\nint {name}_{function_ending(pass_name)}({parameters});\n{''.join(lists)}"


def _rows(tensors: Sequence[NativeTensor], program: NativeProgram) -> str:
    rows, numbered = [], program.tensors
    for each in tensors:
        texts = ", ".join(f'"{_escaped(text)}"' for text in (each.name, each.dtype, each.layout))
        shape = ", ".join(_in_words(size, program) for size in each.shape).replace(" * ", " x ").replace("//", "div")
        rows.append(f"        {{{numbered.index(each)}, {texts}, {len(each.shape)}}}, /* [{_escaped(shape)}] */\n")
    return "".join(rows)


def _escaped(text: str) -> str:
    return "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text.encode(errors="backslashreplace"))
