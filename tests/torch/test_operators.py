"""What PyTorch's compiler, allocator and streams rely on."""

import pytest

from tests.support import eventually
from tests.torch.cases import (
    CASES,
    Case,
    as_tuple,
    assert_close,
    mt,
    regular,
    tensor,
    torch,
    with_gradients,
)

OPERATORS = {
    "expm": ([(2, 3, 3)], ()),
    "expm_frechet": ([(1, 3, 3), (2, 3, 3)], ()),
    "matmul": ([(1, 3, 3), (2, 3, 2)], ()),
    "along_time": ([(1, 2, 3, 3), (2, 3)], (True, True)),
    "states": ([(1, 2, 3, 3), (2, 1, 3, 2)], (True,)),
    "solve": ([(3, 3), (3, 2)], ("whole",)),
    "slogdet": ([(3, 3)], ()),
    "cholesky": ([(2, 3, 3)], ()),
    "eigh": ([(2, 3, 3)], ()),
    "solve_tridiagonal": ([(3, 3), (3, 3), (1, 3), (3, 1)], (-2, False, "raise")),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(device, name):
    """The tracing that it leaves out on the CPU is tested below, for all operators at once."""
    shapes, options = OPERATORS[name]
    dtype = "float64" if name == "eigh" else "complex128"
    given = [
        tensor(shape, dtype, device, seed).mT.contiguous().mT for seed, shape in enumerate(shapes)
    ]
    given[0] = regular(given[0])
    tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
    tests += ["test_aot_dispatch_dynamic"] * (device == "cuda")
    arguments = *(x.requires_grad_() for x in given), *options
    results = torch.library.opcheck(getattr(torch.ops.multigpu, name), arguments, test_utils=tests)
    assert results == dict.fromkeys(tests, "SUCCESS")


@pytest.mark.parametrize(
    ("device", "compiler", "dtype"),
    [
        ("cpu", "aot_eager", "complex128"),
        pytest.param("cuda", "inductor", "float64", marks=pytest.mark.gpu),
        pytest.param("cuda", "inductor", "complex128", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.timeout(300)
def test_every_function_compiles_into_one_graph(device, compiler, dtype):
    names = "expm", "product", "states", "vectors", "cholesky", "slogdet", "eigh", "tridiagonal"
    cases = [CASES[name] for name in names]

    def everything(*inputs):
        results, first = (), 0
        for case in cases:
            results += as_tuple(case.ours(*inputs[first : first + len(case.shapes)]))
            first += len(case.shapes)
        return results

    inputs = [x for case in cases for x in case.inputs(dtype, device)]
    compiled = torch.compile(everything, backend=compiler, fullgraph=True, dynamic=False)
    assert_close(with_gradients(compiled, inputs), with_gradients(everything, inputs))


def test_compiled_code_takes_other_sizes(device):
    def function(a, state):
        return mt.propagate(a, state, cumulative=True)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for steps in 2, 7:
        inputs = CASES["states"]._replace(shapes=[(5, steps, 3, 3), (3,)]).inputs("float64", device)
        assert_close(with_gradients(compiled, inputs), with_gradients(function, inputs))


def test_compiled_code_takes_reverse_mode_and_refuses_forward_mode(device):
    a, jacobian = tensor((2, 2), "float64", device), torch.func.jacrev(mt.expm)
    assert_close(torch.compile(jacobian, backend="aot_eager", fullgraph=True)(a), jacobian(a))
    function = torch.compile(lambda a: torch.func.jvp(mt.expm, (a,), (a,)), backend="aot_eager")
    with pytest.raises(RuntimeError, match="no forward-mode"):
        function(a)


VIEWS = {
    "adjoint": lambda x: x.mH,
    "negated": lambda x: x.conj().imag,
    "strided": lambda x: torch.stack([x, x], -1)[..., 1],
    "expanded": lambda x: x[:1].expand(x.shape),
    "offset": lambda x: torch.cat([x.real.flatten()[:1], x.real.flatten()])[1:].view(x.shape),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("name", ["expm", "ordered_product", "slogdet", "solve"])
def test_views_are_read_rightly_and_left_alone(device, name, view):
    x = view(regular(tensor((3, 4, 4), "complex128", device)) / 8)
    plain, count = x.clone(memory_format=torch.contiguous_format), 1 + (name == "solve")
    assert_close(getattr(mt, name)(*[x] * count), getattr(mt, name)(*[plain] * count))
    assert torch.equal(x, plain)


def test_a_result_is_its_own_and_may_be_changed(device):
    a = tensor((2, 1, 3, 3), "float64", device).requires_grad_()
    before = a.detach().clone()
    mt.ordered_product(a).mul_(2).sum().backward()
    assert torch.equal(a, before) and (a.grad == 2).all()


@pytest.mark.parametrize("name", CASES)
def test_empty_stacks(device, name):
    case, ndim = CASES[name], max(map(len, CASES[name].shapes))
    shapes = [(0, *[1] * (ndim - len(shape)), *shape) for shape in case.shapes]
    others = {"state": (0, 1, 2), "states": (0, 1, 2), "vectors": (0, 2, 3)}
    shapes[1:] = [others[name]] if name in others else shapes[1:]
    found = with_gradients(case.ours, case._replace(shapes=shapes).inputs("float64", device))
    assert not any(x.numel() for x in found)
    assert [x.shape for x in found[-len(shapes) :]] == shapes


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shapes", [[(3, 291, 4, 4)], [(2, 32, 3, 3), (5, 1, 3)]])
def test_the_gradients_of_sequences_of_many_runs(device, dtype, shapes):
    case = Case(lambda m, a, *state: m.propagate((a - a.mH) / 16, *state), shapes)
    inputs = case.inputs(dtype, device)
    assert_close(with_gradients(case.ours, inputs), with_gradients(case.theirs, inputs))


@pytest.mark.parametrize("cumulative", [False, True])
def test_no_steps_leave_the_state(device, cumulative):
    a, state = (tensor(x, "float64", device).requires_grad_() for x in ((2, 0, 3, 3), (3,)))
    x = mt.propagate(a, state, cumulative=cumulative)
    assert torch.equal(x, state.expand((2, 0, 3) if cumulative else (2, 3)))
    x.sum().backward()
    assert a.grad.shape == a.shape and (state.grad == (0 if cumulative else 2)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["expm", "state", "solve", "one matrix", "tridiagonal"])
def test_work_is_on_the_current_stream(name):
    case, busy = CASES[name], torch.ones(4096, 4096, device="cuda", dtype=torch.float64)
    inputs = case.inputs("float64", "cuda")
    expected, late = with_gradients(case.ours, inputs), [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        # On any other stream, the function would run before these products end, and see zeros.
        for _ in range(20):
            torch.mm(busy, busy)
        late = [x.copy_(y.detach()).requires_grad_() for x, y in zip(late, inputs, strict=True)]
        found = with_gradients(case.ours, late)
    stream.synchronize()
    assert_close(found, expected)


@pytest.mark.gpu
def test_the_only_memory_is_pytorchs_and_nothing_is_copied():
    import cupy

    a, pool = (
        tensor((2**16, 8, 8), "float64", "cuda").requires_grad_(),
        cupy.get_default_memory_pool(),
    )
    mt.expm(a.detach()[:2])
    pool.free_all_blocks()
    held, pooled = torch.cuda.memory_allocated(), pool.total_bytes()
    torch.cuda.reset_peak_memory_stats()
    x = mt.expm(a / 8)
    (gradient,) = torch.autograd.grad(x, a, x)
    # There are a / 8, its exponential, and the gradients of a / 8 and of a.
    assert torch.cuda.max_memory_allocated() - held < 4.2 * a.nbytes
    assert pool.total_bytes() <= pooled
    del x, gradient
    # Autograd's own thread may drop its reference to the gradient a moment later.
    assert eventually(lambda: torch.cuda.memory_allocated() <= held, seconds=1)


@pytest.mark.gpu
def test_a_large_factorization_with_streams_of_its_own():
    a, b = regular(tensor((3000, 3000), "float64", "cuda")), tensor((3000, 2), "float64", "cuda")
    inputs = [a.requires_grad_(), b.requires_grad_()]
    assert_close(with_gradients(mt.solve, inputs), with_gradients(torch.linalg.solve, inputs))
