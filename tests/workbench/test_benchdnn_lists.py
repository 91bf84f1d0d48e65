"""benchdnn's lists: their grammar, their includes, their types, and telling transposed ones from the others."""

import pytest

from convplan import ConvDescriptor, DescriptorError
from convplan.workbench import read_layers

pytestmark = pytest.mark.filterwarnings("error")

A, B, C = 'ic4oc6iw9kw3n"a"', 'g2ic4oc4ih7kh1n"b"', 'mb3ic2oc2id5kd3n"c"'


@pytest.fixture
def read(tmp_path):
    """Writes a list and the files beside it, and reads the list."""

    def write_and_read(text, others=None, name="list", **keywords):
        for file, contents in {name: text, **(others or {})}.items():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(contents)
        return read_layers(tmp_path / name, **keywords)

    return write_and_read


def batches(layers):
    return [(layer.name, layer.descriptor.input_shape[0]) for layer in layers]


def types(layers):
    return [(each.dtype, each.filter_dtype, each.output_dtype) for _, each, *_ in layers]


@pytest.mark.parametrize(
    "text",
    [
        f"{A} {B}\t{C}",
        f"{A} --stag=axb {B} # {A}\n{C}",
        f"{A} \\\n  {B}\\\n{C} \\",
        f"--stag=axb \\\n{A}\n--attr-post-ops=, \\\n  relu,\\\n # why\n sum:0.5 \\\n +tanh\n{B}\n{C}",
        f'ic4oc6\\\n  iw9kw3n"a" g2\\\n{B[2:]}\n{C}',
        f'ic4 oc6 iw9 kw3 n"a"\n{B}\n{C}',
        f"ic4oc6iw9kw3na g2ic4oc4ih7kh1_nb {C}",
        f"# from onednn_verbose,exec,cpu,convolution\n{A} # onednn_verbose,\n{B}\n{C}",
    ],
)
def test_line_breaks_do_not_matter(text, read):
    assert read(text) == read(f"{A}\n{B}\n{C}")


def test_a_continued_option(read):
    assert batches(read(f"--mb=1,\\\n   5, \\\n 7 \\\n--dir=FWD_I {A}")) == [("a", 1), ("a", 5), ("a", 7)]


@pytest.mark.parametrize(
    "text, plain",
    [
        ("ic1oc2iw9kw5pd0", "ic1oc2iw9kw5"),
        ("ic1oc2iw9kw5sh1dh0ph0", "ic1oc2iw9kw5"),
        ("ic1oc2ih9kh5ph2sh2sd1sw1pw0", "ic1oc2ih9kh5ph2sh2iw9kw5pw2sw2"),
        ("ic1oc2iw9ow0kw5", "ic1oc2iw9kw5"),
    ],
)
def test_defaults_alone_make_no_axis(text, plain):
    assert ConvDescriptor.parse(text) == ConvDescriptor.parse(plain)


def test_options_go_into_an_include_and_come_out_of_it(read):
    others = {"sets/inner": f"{A} --batch=shapes --mb=7", "sets/shapes": B, "shapes": C}
    layers = read(f"--mb=5 --batch=sets/inner {A}\n--reset --batch=shapes --batch=shapes", others)
    assert batches(layers) == [("a", 5), ("b", 5), ("a", 7), ("c", 3), ("c", 3)]


def test_a_long_list(read):
    layers = read("--mb=1,2,3\n" + "--batch=shapes\n" * 100, {"shapes": f"{A}\n" * 100})
    assert batches(layers) == [("a", 1), ("a", 2), ("a", 3)] * 10_000


def test_includes_that_multiply_are_stopped(read):
    others = {f"level{n}": f"--batch=level{n + 1}\n" * 9 for n in range(12)}
    with pytest.raises(DescriptorError, match="includes come to more than"):
        read("--batch=level0", others | {"level12": "--reset"})


@pytest.mark.parametrize(
    "option, wanted",
    [
        ("--dt=f32,bf16", [("float32",) * 3, ("bfloat16",) * 3]),
        ("--dt=u8:s8:u8,s8:s8:f32", [("uint8", "int8", "uint8"), ("int8", "int8", "float32")]),
        ("--cfg=u8s8s32,bf16bf16f32", [("uint8", "int8", "int32"), ("bfloat16", "bfloat16", "float32")]),
        ("--cfg=u8s8u8s32_wino", [("uint8", "int8", "uint8")]),
        ("--dt=bf16 --cfg=f16", [("float16",) * 3]),
        ("--dt=bf16 --dt=", [("float32",) * 3]),
        ("--dt=f8_e5m2:f8_e4m3:f16", [("float8_e5m2", "float8_e4m3fn", "float16")]),
    ],
)
def test_types(option, wanted, read):
    assert types(read(f"{option} {A}")) == wanted


def test_a_backward_pass_has_its_gradients_types(read):
    bwd, upd, every = read(
        f"--dir=BWD_D --dt=f32:bf16:bf16 {A} --dir=BWD_WB --dt=bf16:f32:bf16 {A} --dir=FWD_B,BWD_D,BWD_W --dt=f16 {A}"
    )
    assert (bwd.passes, bwd.descriptor.dtype, bwd.descriptor.grad_input_dtype) == (("bwd",), "bfloat16", "float32")
    assert (upd.passes, upd.descriptor.dtype, upd.descriptor.grad_filter_dtype) == (("upd",), "bfloat16", "float32")
    assert every.passes == ("fwd", "bwd", "upd")


@pytest.mark.parametrize(
    "text, names, warning",
    [
        (f"--dt=u8:s8:bf16 {A}", "a", r"u8:s8:bf16, so these write float32: a \(list, line 1\)"),
        (f"{A}\n--dt=f4_e2m1 {B}", "a", r"left out: b \(list, line 2\)"),
        (f"--match=.*kh1ph0.* {A} {B} --match= {C}", "bc", r"--match.*: a \(list, line 1\)$"),
        (f"--attr-post-ops=relu+dw:k3s1p1 {B}", "b", "without the depthwise convolution.*: b"),
        (f"--dtt=bf16 {A}", "a", "not known.*--dtt=bf16"),
    ],
)
def test_what_is_left_out_or_changed_is_named(text, names, warning, read):
    with pytest.warns(UserWarning, match=warning):
        assert "".join(layer.name for layer in read(text)) == names


@pytest.mark.parametrize(
    "name, text, transposed",
    [
        ("deconv/shapes", A, True),
        ("test_deconv_all", "--batch=plain", True),
        ("list", "--batch=deconv/more", True),
        ("list", f"--deconv --reset {A}", True),
        ("deconv/shapes", f"--conv {A}", False),
        ("deconv_project/list", A, False),
        ("conv/shapes", "ic4oc4ih4oh8kh1sh2ph0", False),
    ],
)
def test_a_list_is_transposed_by_its_options_name_or_folder(name, text, transposed, read):
    (layer,) = read(text, {"plain": A, "deconv/more": A}, name)
    assert layer.descriptor.transposed == transposed


def test_the_folder_counts_from_within(read, tmp_path, monkeypatch):
    read(A, name="deconv/shapes")
    monkeypatch.chdir(tmp_path / "deconv")
    assert read_layers("shapes")[0].descriptor.output_shape == (2, 6, 11)


@pytest.mark.parametrize(
    "problem",
    ["ic4oc4ih4oh8kh4sh2ph1", "ic4oc4ih4oh8kh4sh2", "ic4oc4ih5oh7kh3ph0", "ic4oc4iw4kw8sw4", 'ic4oc4ih5kh1n"deconv2"'],
)
def test_a_list_that_may_be_transposed_must_say(problem, read):
    with pytest.raises(DescriptorError, match=r"line 2: .*--transposed.*--deconv"):
        read(f"{A}\n{problem}")
    assert read(problem, transposed=True)[0].descriptor.transposed


@pytest.mark.parametrize(
    "text, message",
    [
        ("--batch=loop", "list: line 1: loop: line 2: --batch=./list includes a file within itself"),
        ("\n--batch=broken", "list: line 2: broken: line 1: .* lacks kw"),
        (f"--batch=prose {A}", "prose: it has text but no option or problem"),
        ("--batch=.", "is no file"),
        (f"mb8ih56kh3\n{A}", "line 1: .* lacks ic and oc"),
        (f"{A} oc4iw9kw3", "lacks ic"),
        (f"--dt=f32, bf16\n{A}", "line 1: 'bf16'"),
        (f"--dt=u8:s8 {A}", "one type or three"),
        (f"--cfg=fast {A}", "one type or three"),
        (f"--mb 4 {A}", "--mb has no value"),
        (f"--match=(a|b)+ {A}", "--match has"),
        (f"--dt=s4 {A}", "no convolution left: .*s4:s4:s4"),
    ],
)
def test_mistakes_are_named(text, message, read):
    with pytest.raises(DescriptorError, match=message):
        read(text, {"loop": "\n--batch=./list", "broken": "ic1oc1iw3", "prose": "Read me"})
