"""Lists of layers, as people and programs really write them."""

import pytest

from convplan import ConvDescriptor, DescriptorError
from convplan.problem import benchdnn
from convplan.workbench import NamedLayer, read_layers, sources
from convplan.workbench.suites import SUITES

STEM = ConvDescriptor((8, 3, 224, 200), (64, 3, 7, 7), stride=2, padding=3)
DEPTHWISE = ConvDescriptor((2, 32, 56, 56), (32, 1, 3, 3), padding=2, dilation=2, groups=32)
UP = ConvDescriptor((2, 16, 40, 40), (16, 8, 4, 4), stride=2, padding=1, transposed=True)
WANTED = [NamedLayer("stem", STEM), NamedLayer("dw 1", DEPTHWISE, 3), NamedLayer("up", UP)]
TABLE = """name,batch,in_channels,out_channels,size,kernel,stride,padding,dilation,groups,transposed,repeats
stem,8,3,64,224x200,7,2,3,,,,
dw 1,2,32,32,56x56,3x3,1,same,2,32,no,3
up,2,16,8,40x40,4,2,1,1,1,true,1
"""
LIST = """mb8ic3oc64ih224kh7sh2ph3iw200kw7sw2pw3n"stem"
g32ic32oc32_ih56kh3dh1ph2n"dw 1*3"
--deconv
ic16oc8ih40oh80kh4sh2ph1n"up"
"""
RECORD = "cpu,{},jit:avx2,{},src:{}:a:blocked:aBcd8b::f0 wei:f32:a:blocked:abcd::f0,,alg:convolution_direct,{},0.25"
STEM_RECORD = RECORD.format("convolution", "forward_training", "f32", benchdnn.notation(STEM))
HABITS = {
    "clean": lambda text: text.encode(),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "spaces": lambda text: text.replace(",", " , ").replace("\n", "  \n  ").encode(),
    "capitals": lambda text: text.upper().encode(),
    "blank rows": lambda text: text.replace("\n", "\n\n,,,\n").encode(),
    "comments": lambda text: ('# ic3, oc4, "size\n' + text.replace("\n", "\n# it's \"odd\n", 2)).encode(),
    "title": lambda text: ("Topic 2: layers of our network, März\n\n" + text.rstrip()).encode(),
}


def read(tmp_path, contents, **keywords):
    (tmp_path / "layers.txt").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_layers(tmp_path / "layers.txt", **keywords)


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("text", [TABLE, LIST], ids=["table", "list"])
def test_untidy_files_read_like_clean_ones(text, habit, tmp_path):
    assert [layer._replace(name=layer.name.lower()) for layer in read(tmp_path, HABITS[habit](text))] == WANTED


def test_other_ways_to_write_a_table(tmp_path):
    by_axis = "W,H,C,N,K,S,R,Pad W,Pad H,Stride,# source\n200,224,3,8.0,64,7,7,3,3,2,a paper"
    tuples = 'mb,ic,oc,Input size,Kernel size,stride,pad\n8,3,64,"(224, 200)","[7, 7]",2,3'
    assert read(tmp_path, by_axis)[0].descriptor == read(tmp_path, tuples)[0].descriptor == STEM
    (line,) = read(tmp_path, "ic,oc,length,kernel,dtype,pass\n4,8,100,3,BF16,upd fwd")
    assert line[1:] == (ConvDescriptor((1, 4, 100), (8, 4, 3), dtype="bfloat16"), 1, ("fwd", "upd"))


@pytest.mark.parametrize(
    ("cells", "rank"),
    [
        *((cells, 1) for cells in ("(20,)|3", "[20]|3", "( 20, )|(3,)", "20|(3,)", "20|3|(1,)")),
        *((cells, 2) for cells in ("20|3x3", "20x20|(3,)", "20|3|(1, 1)", "20|||3|3")),
    ],
)
def test_any_cell_may_show_the_rank(cells, rank, tmp_path):
    (layer,) = read(tmp_path, f"ic|oc|size|kernel|stride|kh|kw\n4|8|{cells}{'|' * (4 - cells.count('|'))}")
    assert layer.descriptor == ConvDescriptor((1, 4, *[20] * rank), (8, 4, *[3] * rank))


@pytest.mark.parametrize("cell", ["1.6E+01", "1.60E+01", "1,600e1", "160E-1", "16.0000", "16,00"])
def test_a_spreadsheets_ways_to_write_16(cell, tmp_path):
    (layer,) = read(tmp_path, f"name;ic;oc;length;kernel;count\ngröße;{cell};4;{cell};3;{cell}")
    assert layer == NamedLayer("größe", ConvDescriptor((1, 16, 16), (4, 16, 3)), 16)


def test_a_number_that_may_have_been_rounded_is_named(tmp_path):
    with pytest.warns(UserWarning, match=r"rounded.*1\.02E\+03 \(line 2\)"):
        (layer,) = read(tmp_path, "ic,oc,length,kernel\n1.02E+03,4,9,3")
    assert layer.descriptor.input_shape == (1, 1020, 9)


def test_a_log_gives_all_three_types(tmp_path):
    record = STEM_RECORD.replace("src:f32", "src_u8").replace("wei:f32", "dst_s8::blocked:acdb:f0 wei_s8")
    desc = read(tmp_path, f"onednn_verbose,exec,{record}")[0].descriptor
    assert (desc.dtype, desc.filter_dtype, desc.output_dtype) == ("uint8", "int8", "int8")


def test_benchdnn_options_hold_until_reset(tmp_path):
    layers = read(tmp_path, "--mb=1,4 --dir=BWD_W --dt=u8:s8:u8 --stag=axb\nic4oc4iw9kw3\n--reset ic4oc4iw9kw3 # last")
    found = [(layer.descriptor.input_shape[0], layer.descriptor.dtype, len(layer.passes)) for layer in layers]
    assert found == [(1, "uint8", 1), (4, "uint8", 1), (2, "float32", 3)]


def test_a_verbose_log(tmp_path):
    lines = [
        "onednn_verbose,v1,info,cpu,isa:Intel AVX2",
        "epoch 1, convolution layers ic3",
        f"onednn_verbose,v1,primitive,create:cache_miss,{STEM_RECORD}",
        "onednn_verbose,v1,primitive,create:dispatch,convolution,cpu,convolution,brg,forward_training,unsupported isa",
        f"onednn_verbose,v1,primitive,exec,{STEM_RECORD}",
        f"[rank 0] dnnl_verbose,1700000000000.5,exec,{STEM_RECORD}",
        "onednn_verbose,exec,cpu,reorder,jit:uni,undef,src_f32::blocked:abcd:f0,,,8x3x224x200,0.1",
        "onednn_verbose,exec," + RECORD.format("deconvolution", "backward_weights", "bf16", benchdnn.notation(UP)),
        f"onednn_verbose,v1,primitive,exec,{STEM_RECORD}"[:-20],
    ]
    with pytest.warns(UserWarning, match="cut short.*line 9"):
        stem, up = read(tmp_path, "\n".join(lines))
    assert stem == NamedLayer("conv 1", STEM, 2, ("fwd",))
    assert (up.descriptor.output_shape, up.descriptor.dtype, up.passes) == (UP.output_shape, "bfloat16", ("upd",))
    assert read(tmp_path, "\n".join(lines[:4])) == [stem._replace(repeats=1)]


@pytest.mark.parametrize(
    "text, message",
    [
        (TABLE.replace("56x56,3x3", "56,3"), "line 3: size 56 could be a line or a square"),
        (TABLE.replace("56x56,3x3", "[56],3x3"), "line 3: kernel is '3x3'; .* each of the 1 axes"),
        (TABLE.replace("224x200", "224x1.200"), "line 2: size is '224x1.200'"),
        (TABLE.replace("3x3", "3,3"), "line 3: it has more cells"),
        (TABLE.replace(",1,1,true,1", ""), "line 4: it has 8 of the 12 cells"),
        ("\n" + TABLE.replace("stride", "strde"), "line 2: the column 'strde' is not known"),
        (TABLE.replace("groups", "C"), "line 1: the columns 'in_channels' and 'C' both"),
        (TABLE.replace("stem,8,3", "stem,8,"), "line 2: in_channels is missing"),
        (TABLE.replace("true", "maybe"), "line 4: transposed is 'maybe'"),
        (TABLE.replace("2,32,no", "2,5,no"), "line 3: groups is 5"),
        ("ic,oc,h,w,kh\n1,1,8,8,3", "line 2: give kernel in one cell"),
        ("problem,batch\nic1oc1iw4kw1,4", "line 1: the problem column already gives"),
        (LIST.replace("--deconv", ""), "line 4: .* If it is transposed"),
        (LIST.replace("oc32", ""), "line 2: .* lacks oc"),
        (LIST.replace('"\ng32', '" of ResNet\ng32'), "line 1: .* goes on after its name"),
        (LIST + "--batch=more", "line 5: --batch names 'more', which is no file"),
        (f"onednn_verbose,exec,{STEM_RECORD[:50]}\n\n", "line 1: .* incomplete"),
        (TABLE.replace("dw 1", "größe").encode("cp1252"), "line 3: it is not UTF-8 text; save it as UTF-8"),
        (TABLE.encode("utf-16"), "line 1: it is not UTF-8"),
        (TABLE.encode("utf-16-le"), "not UTF-8"),
        (TABLE.replace("stem,8", "stem,1.65E+01"), "line 2: batch is '1.65E"),
        (TABLE.replace("stem,8", "stem,8.000"), "line 2: batch is '8.000'"),
        (TABLE.replace("stem,8", "stem,1E+999"), "line 2: batch is '1E"),
        ('ic,oc,w,kw,notes\n1,1,8,3,"open\n2,2,8,3,\n', "close its quote"),
        ("", "has no convolution"),
        (b"PK\3\4\0\0 a workbook", "not text"),
        ("ic1oc1iw4kw1\n" * 51, "more than 50 layers"),
        ("\n" * 2_000_001, "more than 2000000 lines"),
        (" " * 30000, "line 1: it has more than"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) and "\n" not in value else "file",
)
def test_what_is_unclear_names_its_file_line_and_cause(text, message, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_LAYERS", 50)
    with pytest.raises(DescriptorError, match=rf"layers\.txt.*{message}"):
        read(tmp_path, text)


def test_an_onnx_model(tmp_path):
    from onnx import TensorProto, helper, save

    nodes = [helper.make_node("Conv", [x, "w"], [y], f"to {y}", pads=[1, 1]) for x, y in ("xy", "yz")]
    x, z = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 2, "time"]) for name in "xz")
    weights = helper.make_tensor("w", TensorProto.FLOAT, (2, 2, 3), range(12))
    save(helper.make_model(helper.make_graph(nodes, "two", [x], [z], [weights])), tmp_path / "two.onnx")
    (layer,) = read_layers(tmp_path / "two.onnx", batch=4, sizes={"time": 50})
    assert (layer.name, layer.repeats, layer.descriptor.output_shape) == ("to y", 2, (4, 2, 50))


def test_a_file_without_end_is_refused():
    with pytest.raises(DescriptorError, match="larger than 64 MiB"):
        read_layers("/dev/zero")


def test_arguments_override_the_source():
    (layer,) = read_layers("MB8IC3OC64IH224KH7SH2PH3", batch=5, dtype="f16", layout="channels_last")
    desc = layer.descriptor
    assert (desc.input_shape[0], desc.filter_dtype, str(desc.output_layout)) == (5, "float16", "NHWC")


@pytest.mark.parametrize("suite", [name for name in SUITES if name != "companions"])
def test_notation_reads_back(suite):
    for _, desc, *_ in read_layers(suite):
        assert ConvDescriptor.parse(benchdnn.notation(desc), transposed=desc.transposed) == desc


def test_another_type_leaves_a_convolutions_layouts():
    (layer,) = read_layers("Conv((1, 16, 8, 8), (16, 16, 3, 3), input_layout=channels_last)", dtype="bf16")
    wanted = ConvDescriptor((1, 16, 8, 8), (16, 16, 3, 3), input_layout="channels_last", dtype="bfloat16")
    assert layer.descriptor == wanted
