"""State in a graph, arithmetic on values, and "auto" layouts at a network's edges."""

import operator

import numpy as np
import pytest
from effort import either
from graphs import arrays_for, run

import convplan
from convplan import ConvDescriptor, DescriptorError, ElementwiseDescriptor, Graph, NormDescriptor, create_network


def states_of(network, *names):
    return [network.bound(name).numpy().tolist() for name in names]


def steps_of(network):
    return [line for line in network.explain().splitlines() if line.startswith("  ")]


def test_a_run_reads_the_old_states_and_then_replaces_them():
    graph = Graph()
    a, b, c = (graph.state(name, [value]) for name, value in zip("abc", (0, 1, 7), strict=True))
    graph.update(a, b)
    graph.update(b, a + b)
    graph.update(c, a)
    graph.output("late", a * 2 + b)
    network = create_network(graph)
    network.bind(late=(late := np.zeros(1, "float32")))
    seen = []
    for _ in range(6):
        network.execute("fwd")
        seen.append(late.item())
    assert seen == [1, 3, 4, 7, 11, 18]
    assert states_of(network, *"abc") == [[8], [13], [5]]


def test_two_states_change_places():
    graph, values = Graph(), arrays_for(a=(2, 32, 3), b=(2, 32, 3))
    a, b = graph.state("a", values["a"], layout="NCW16c"), graph.state("b", values["b"])
    graph.update(a, b)
    graph.update(b, a)
    network = create_network(graph)
    network.execute("fwd")
    assert states_of(network, "a", "b") == [values["b"].tolist(), values["a"].tolist()]


@pytest.mark.counts_as("random updates of states")
@pytest.mark.parametrize("seed", range(either(3, 300)))
def test_random_updates_equal_the_same_arithmetic_in_numpy(seed):
    rng, shape, graph = np.random.default_rng(seed), (2, 16, 16), Graph()
    arrays = [rng.integers(-3, 4, shape).astype("float32") for _ in range(3)]
    layouts = ["channels_first", "channels_last", "auto"]
    states = [graph.state(f"s{i}", each, layout=rng.choice(layouts).item()) for i, each in enumerate(arrays)]
    operations = [  # each on values, and then on arrays
        (operator.add,) * 2,
        (operator.sub,) * 2,
        (lambda a, b: -a,) * 2,
        (lambda a, b: graph.permute(a, (0, 2, 1)), lambda a, b: a.transpose(0, 2, 1)),
        (lambda a, b: graph.stop_gradient(a), lambda a, b: a),
        (
            lambda a, b: graph.concat([graph.channels(a, 8, 16), graph.channels(b, 0, 8)]),
            lambda a, b: np.concatenate([a[:, 8:], b[:, :8]], 1),
        ),
    ]
    program = [(rng.integers(len(operations)), *rng.integers(3 + line, size=2)) for line in range(5)]
    *following, shown = rng.integers(3 + len(program), size=4)

    def computed(values, side):
        for operation, first, second in program:
            values = [*values, operations[operation][side](values[first], values[second])]
        return [values[each] for each in following], values[shown]

    values, result = computed(states, 0)
    graph.output("y", result)
    for state, value in zip(states, values, strict=True):
        graph.update(state, value)
    network = create_network(graph, threads=[1, 4][seed % 2])
    network.bind(y=network.tensor("y"))
    for _ in range(2):
        network.execute("fwd")
        arrays, wanted = computed(arrays, 1)
        assert states_of(network, "s0", "s1", "s2", "y") == [each.tolist() for each in (*arrays, wanted)]


def test_a_state_is_updated_in_place_where_nothing_needs_the_old_value():
    graph = Graph()
    total = graph.state("total", np.ones((2, 16, 5)), layout="auto")
    graph.update(total, total * 2 + graph.input("x", total.shape, layout="auto"))
    network = create_network(graph)
    (step,) = steps_of(network)
    assert "in place" in step
    network.bind(x=network.tensor("x", np.ones(total.shape)))
    network.execute("fwd")
    network.execute("fwd")
    assert (network.bound("total").numpy() == 7).all()


def test_running_statistics_are_states_that_others_may_read():
    graph, x = Graph(), arrays_for(x=(4, 3, 5))["x"]
    mean, variance = graph.state("mean", [1, 2, 3]), graph.state("variance", np.ones(3))
    desc = NormDescriptor(x.shape, momentum=0.5)
    y = graph.add(desc, input=graph.input("x", x.shape), scale=1, bias=0, running_mean=mean, running_variance=variance)
    graph.output("y", y + graph.reshape(mean, (3, 1)))
    network = create_network(graph)
    network.bind(x=x, y=(y := np.empty_like(x)))
    network.execute("fwd")
    np.testing.assert_allclose(y.mean((0, 2)), [1, 2, 3], atol=1e-6)
    np.testing.assert_allclose(network.bound("mean").numpy(), (x.mean((0, 2)) + np.array([1, 2, 3])) / 2, rtol=1e-6)


def test_bwd_sees_the_state_that_fwd_read():
    graph = Graph()
    factor = graph.state("factor", [[3, 4]])
    graph.output("y", graph.input("x", (1, 2), gradient=True) * factor)
    graph.update(factor, factor + 10)
    found = run(create_network(graph), {"factor": [[3, 4]], "x": [[1, 1]], "grad_y": [[1, 2]]})
    assert (found["grad_x"].tolist(), found["factor"].tolist()) == ([[3, 8]], [[13, 14]])


def test_saving_keeps_the_present_state(tmp_path):
    graph = Graph()
    count = graph.state("count", initial := np.array([5]))
    initial[0] = 0
    graph.update(count, count + 1)
    network = create_network(graph)
    network.execute("fwd")
    network.release()
    network.save(tmp_path / "counter.cvp")
    network.release("count")
    with pytest.raises(convplan.BindError, match="has been released"):
        network.save(tmp_path / "counter.cvp")
    loaded = convplan.load(tmp_path / "counter.cvp")
    loaded.execute("fwd")
    assert states_of(loaded, "count") == [[7]]
    assert states_of(create_network(graph), "count") == [[5]]


def test_arithmetic_broadcasts_as_numpy_does():
    graph, data = Graph(), {name: each + 3 for name, each in arrays_for(x=(2, 3, 4), row=(4,), column=(3, 1)).items()}
    values = {name: graph.input(name, each.shape) for name, each in data.items()}
    wanted = {}
    pairs = [("x", "row"), ("row", "x"), ("column", "row"), ("row", 2), (2, "row"), (data["column"], "x")]
    for function in (operator.add, operator.sub, operator.mul, operator.truediv):
        for number, pair in enumerate(pairs):
            ours, theirs = ([side[x] if isinstance(x, str) else x for x in pair] for side in (values, data))
            graph.output(f"{function.__name__}{number}", function(*ours))
            wanted[f"{function.__name__}{number}"] = function(*theirs)
    graph.output("sum", (-values["x"]).sum())
    graph.output("mean", values["row"].astype("bfloat16").apply("square").mean())
    wanted |= {"sum": [-data["x"].sum()], "mean": [np.square(data["row"]).mean()]}
    found = run(create_network(graph), data)
    for name, each in wanted.items():
        np.testing.assert_allclose(found[name], np.array(each, "float32"), rtol=1e-6, err_msg=name, strict=True)


def test_long_sums_and_numbers_beyond_a_narrow_type():
    graph, shapes = Graph(), {"rows": (2048, 1000), "line": (2**21 + 1,)}
    for name, shape in shapes.items():
        graph.output(f"mean of {name}", graph.input(name, shape).mean())
    graph.output("quotient", 1e5 / graph.state("small", 100, "float16"))
    found = run(create_network(graph), {"small": [100]} | {name: np.full(shape, 0.1) for name, shape in shapes.items()})
    assert [found[f"mean of {name}"].item() for name in shapes] == pytest.approx([0.1, 0.1], rel=1e-5)
    assert found["quotient"] == 1000


def test_a_layer_takes_numbers_and_vectors():
    graph, shape = Graph(), (convplan.Size("batch", 1, 4, typical=2), 3, 2)
    y = graph.add(ElementwiseDescriptor(shape, ["sub"]), input=graph.input("x", shape), residual=1)
    desc = ElementwiseDescriptor(shape, ["mul"], residual_shape=(1, 3, 1))
    graph.output("y", graph.add(desc, input=y, residual=graph.input("gain", (3,))))
    found = run(create_network(graph), {"x": np.full((2, 3, 2), 3), "gain": [1, 2, 3]})
    assert found["y"].tolist() == [[[2, 2], [4, 4], [6, 6]]] * 2


def test_auto_layouts_need_no_copies():
    def trained(layout):
        graph = Graph()
        x = graph.input("x", (2, 32, 6, 6), layout=layout, gradient=True)
        w = graph.input("w", (32, 32, 3, 3), layout=layout, gradient=True)
        y = graph.add(ConvDescriptor(x.shape, w.shape, padding=1), input=x, filter=w, algorithm="direct")
        graph.output("y", y.apply("abs"), layout=layout)
        return create_network(graph)

    auto, data = trained("auto"), arrays_for(x=(2, 32, 6, 6), w=(32, 32, 3, 3), grad_y=(2, 32, 6, 6))
    layer = convplan.create_layer(ConvDescriptor((2, 32, 6, 6), (32, 32, 3, 3), padding=1), passes="fwd")
    assert [auto.layout(role) for role in ("x", "grad_y", "w", "grad_w")] == [
        layer.layout(role) for role in ("input", "output", "filter", "filter")
    ]
    assert not [step for step in steps_of(auto) if "copy" in step]
    found, wanted = run(auto, data), run(trained("channels_first"), data)
    assert all((found[role] == wanted[role]).all() for role in ("y", "grad_x", "grad_w"))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda g, s: g.update(s + 1, s), "give it a graph.state or a graph.input"),
        (lambda g, s: g.update(s, s.sum()), "cannot replace"),
        (lambda g, s: [g.update(s, s + 1), g.update(s, s + 2)], "updated already"),
        (lambda g, s: g.gradients(s, [s]), "give a single float"),
        (lambda g, s: g.gradients(s.sum(), [s * 2]), "graph.input or graph.state"),
        (lambda g, s: s + s.astype("float16"), "differ in type"),
        (lambda g, s: s + np.ones(2), "do not broadcast"),
        (lambda g, s: s + Graph().input("x", (3,)), "another graph"),
        (lambda g, s: s.apply("add"), "reads input, residual"),
        (lambda g, s: g.input("x", (3,), "uint8") / 255, "convert it with astype"),
        (lambda g, s: [g.update(s, s), create_network(g)], "with themselves"),
        (lambda g, s: s.astype("int8"), "is no float"),
    ],
)
def test_mistakes_are_named(mistake, words):
    graph = Graph()
    with pytest.raises(DescriptorError, match=words):
        mistake(graph, graph.state("s", np.ones(3)))
