"""What the library asks of the driver, and what it makes of the answers. This needs no GPU."""

import re
import textwrap

import pytest
from support.processes import run_python

OWN_STREAM = 300
PRELUDE = """
import ctypes, os, pytest
import ferrogemm
from ferrogemm import Context, DType, Operand, Options, Tensor
from support.products import KERNEL_FORMATS, PRODUCT_KERNELS, WEIGHT_ONLY, format_of, tuned_for, whole_k

driver = ctypes.CDLL("libcuda.so.1")
# A driver that runs nothing gives no known answers, so it never has the sm120 path.
PRODUCT_KERNELS = [name for name in PRODUCT_KERNELS if tuned_for(name) != "sm120"]

def tensors(gpu, memory=None):
    addresses = iter(range((gpu if memory is None else memory) + 1 << 40, 1 << 50, 1 << 32))
    return lambda dtype, *shape, strides=None: Tensor(next(addresses), dtype, shape, strides, gpu)

def arguments(
    gpu, m=200, n=4096, k=1024, memory=None, groups=(), data=DType.E4M3, blocks=(1, 128), block_k=128,
    fp4=0, gguf=None, codes=None,
):
    tensor, data, k = tensors(gpu, memory), DType.BF16 if gguf or codes else data, whole_k(k, gguf)
    def operand(front, rows, dtype, block, scale_type=None):
        is_scaled = dtype not in (DType.BF16, DType.F16, gguf)
        scales = tensor(scale_type or DType.F32, *front, -(-rows // block[0]), -(-k // block[1])) if is_scaled else None
        return Operand(tensor(dtype, *front, rows, k // 8 if dtype == DType.U4X8 else k), scales, *block)
    b = (DType.E2M1, (1, 32)) if fp4 else WEIGHT_ONLY.get(codes) or (gguf or data, (blocks[1], block_k))
    return operand((), m, data, (blocks[0], block_k)), operand(groups, n, *b), tensor(DType.BF16, m, n)
"""


@pytest.fixture(scope="module")
def launches(stand_in_driver):
    """Runs code on the stand-in, and returns its launches."""

    def run(code, **environment):
        environment = stand_in_driver | environment
        output = run_python(PRELUDE + textwrap.dedent(code), **environment)
        return [{key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", line)} for line in output.splitlines()]

    return run


def test_each_gpu_gets_its_own_kernels_and_the_current_context_stays(launches):
    found = launches("""
        driver.cuCtxPushCurrent_v2(ctypes.c_void_p(1))
        for gpu in (0, 1, 0):
            ferrogemm.gemm(*arguments(gpu))
            assert driver.stand_in_depth() == 1
    """)
    assert [launch["gpu"] for launch in found] == [0, 1, 0]


def test_counting_sms_makes_no_context(launches):
    found = launches("""
        from ferrogemm import deep_gemm
        deep_gemm.set_num_sms(1000)
        assert (deep_gemm.get_num_sms(), driver.stand_in_held()) == (132, 0)
    """)
    assert found == []


def test_options_reach_the_launch(launches):
    plain, tuned = launches("""
        ferrogemm.gemm(*arguments(0))
        ferrogemm.gemm(*arguments(0), stream=77, options=Options(dependent_launch=True, sm_budget=7))
    """)
    assert (plain["dependent"], plain["stream"], tuned["dependent"], tuned["stream"]) == (0, 0, 1, 77)
    assert tuned["blocks"] <= 7 < plain["blocks"]


def test_every_kernel_loads_and_launches_within_the_rules(launches):
    found = launches("""
        for kernel in PRODUCT_KERNELS:
            for size in [(1, 8, 32), (1000, 1000, 992)]:
                product = arguments(1, *size, **KERNEL_FORMATS[format_of(kernel)])
                ferrogemm.gemm(*product, options=Options(kernel=kernel))
    """)
    assert len(found) > 40


def test_only_the_commonest_products_take_a_specialised_variant(launches):
    found = launches("""
        from dataclasses import replace
        def variant(call, kernel, *arguments, **keywords):
            call(*arguments, **keywords, options=Options(kernel=kernel), context=Context.cuda(0))
            name = (ctypes.c_char * 64).in_dll(driver, "stand_in_last_function").value.decode()
            return name.removeprefix("fg_" + kernel.split(",")[0])

        gemm, new, whole, (a, b, d) = ferrogemm.gemm, tensors(0), "wide_128x128,split=1", arguments(0, m=100)
        assert variant(gemm, whole, a, b, d) == "_dense"
        assert variant(gemm, "wide_128x128,split=2", a, b, d) == "_split"
        assert variant(gemm, whole, a, b, d, bias=new(DType.BF16, 4096)) == ""
        assert variant(gemm, whole, a, b, d, c=d) == ""
        assert variant(gemm, whole, a, b, replace(d, dtype=DType.F16)) == ""
        assert variant(gemm, whole, a, b._replace(scales=replace(b.scales, dtype=DType.UE8M0)), d) == ""

        whole, (a, b, d) = "wide_128x128_16bit,split=1", arguments(0, data=DType.BF16)
        assert variant(gemm, whole, a, b, d) == "_dense"
        assert variant(gemm, whole, a, replace(b.data, strides=(1, 4096)), d) == ""
        assert variant(gemm, whole, *arguments(0, data=DType.F16)) == ""

        grouped, ids = arguments(0, groups=(3,)), new(DType.I32, 200)
        assert variant(ferrogemm.grouped_gemm, "wide_128x256", *grouped, ids=ids) == "_grouped"
        assert variant(ferrogemm.grouped_gemm, "wide_128x128", *grouped, ids=ids) == ""
    """)
    assert len(found) == 11


def test_grouped_products_and_casts_launch_within_the_rules(launches):
    found = launches("""
        from dataclasses import replace
        ids = Tensor((1 << 40) + (1 << 38), DType.I32, (200,), device=0)
        for kernel in PRODUCT_KERNELS:
            product = arguments(0, groups=(3,), **KERNEL_FORMATS[format_of(kernel)])
            ferrogemm.grouped_gemm(*product, ids=ids, options=Options(kernel=kernel, sm_budget=9))
        a, _, d = arguments(0)
        ferrogemm.quantize(replace(d, shape=a.data.shape), a, options=Options(sm_budget=9))
    """)
    assert len(found) > 30
    assert all(launch["blocks"] <= 9 for launch in found)


def test_the_other_operations_launch_within_the_rules(launches):
    found = launches("""
        new, options = tensors(0), Options(sm_budget=9)
        workspace, sizes = new(DType.UE8M0, 1 << 30), new(DType.I32, 4)
        for data, scales in [(DType.BF16, None), (DType.E4M3, new(DType.F32, 512, 8))]:
            a = new(data, 512, 1024, strides=(1, 512)), scales
            d = new(DType.F32, 4, 512, 512)
            ferrogemm.k_grouped_gemm(a, a, d, sizes=sizes, workspace=workspace, options=options)
        a = new(DType.F16, 99, 128, 128)
        ferrogemm.gemm(a, a, new(DType.F16, 128, 128), sum_batches=True, workspace=workspace, options=options)
        outputs = new(DType.F32, 9, 24), new(DType.F32, 9)
        ferrogemm.prenorm_gemm(new(DType.BF16, 9, 7168), new(DType.F32, 24, 7168), *outputs, options=options)
        keys = new(DType.E4M3, 70, 48, 64), new(DType.F32, 70, 48)
        inputs = new(DType.E4M3, 5, 2, 32, 64), *keys, new(DType.F32, 5, 2, 32)
        lengths, schedule = new(DType.I32, 5, 2), new(DType.I32, 133, 2)
        ferrogemm.indexer_schedule(lengths, schedule, options=options)
        tables = {"lengths": lengths, "page_table": new(DType.I32, 5, 10), "schedule": schedule}
        ferrogemm.paged_indexer_logits(*inputs, new(DType.F32, 5, 2, 480), **tables, options=options)
    """)
    assert len(found) == 8
    assert all(launch["blocks"] <= 9 for launch in found)


def test_a_linear_layer_quantises_into_its_workspace_and_then_multiplies(launches):
    found = launches("""
        from dataclasses import replace
        a, b, d = arguments(0)
        a, size = replace(a.data, dtype=DType.BF16), 200 * 1024 + 6400
        assert ferrogemm.explain_linear(a, b, d).workspace_bytes == size
        with pytest.raises(ferrogemm.WorkspaceError) as refusal:
            ferrogemm.linear(a, b, d)
        assert refusal.value.needed_bytes == size
        workspace = Tensor((1 << 40) + (1 << 38), DType.UE8M0, (size,), device=0)
        for bad, words in [({"shape": (size - 1,)}, f"need {size}"), ({"address": a.address}, "workspace overlaps a")]:
            with pytest.raises(ferrogemm.Error, match=words):
                ferrogemm.linear(a, b, d, workspace=replace(workspace, **bad))
        ferrogemm.linear(a, b, d, workspace=workspace, stream=7, options=Options(sm_budget=9, kernel="wide_64x64"))
    """)
    assert [(launch["stream"], launch["blocks"] <= 9) for launch in found] == [(7, True)] * 2


@pytest.mark.parametrize(
    ("tokens", "interleave", "sms", "count"),
    [(1, 0, 0, 2), (1, 0, 9, 3), (200, 0, 0, 4), (200, 3, 0, 6), (200, 0, 9, 5)],
)
def test_a_layer_of_experts_takes_the_documented_launches(launches, tokens, interleave, sms, count):
    found = launches(f"""
        new = tensors(0)
        experts = [(new(DType.E4M3, 8, 128 * n, 128 * k), new(DType.F32, 8, n, k)) for n, k in ((6, 4), (4, 3))]
        x, ids, weights = new(DType.BF16, {tokens}, 512), new(DType.I32, {tokens}, 2), new(DType.F32, {tokens}, 2)
        keywords = {{"workspace": new(DType.UE8M0, 1 << 30), "activation": ferrogemm.Swiglu(interleave={interleave})}}
        keywords["options"] = Options(sm_budget={sms})
        ferrogemm.moe(x, ids, weights, *experts, new(DType.BF16, {tokens}, 512), stream=7, **keywords)
    """)
    assert [(launch["stream"], launch["dependent"]) for launch in found] == [(7, 0)] + [(7, sms == 0)] * (count - 1)


def test_torch_supplies_workspace_that_is_not_given_and_nothing_stays_alive(launches):
    pytest.importorskip("torch")
    found = launches("""
        import gc, weakref, torch
        b = torch.zeros(8, 128).to(torch.float8_e4m3fn), torch.ones(1, 1)
        trusting = {"context": Context.cuda(0), "options": Options(trust_pointers=True)}
        gc.disable()
        output = weakref.ref(ferrogemm.linear(torch.ones(20, 128), b, torch.empty(20, 8), **trusting))
        assert output() is None
    """)
    assert len(found) == 2


def test_foreign_pointers_are_refused_unless_trusted(launches):
    found = launches("""
        for memory, words in [(1, "d is on GPU 1, but the context is for GPU 0"), (5, "d is in host memory")]:
            with pytest.raises(ferrogemm.InvalidArgumentError, match=words):
                ferrogemm.gemm(*arguments(0, memory=memory))
        with pytest.raises(ferrogemm.InvalidArgumentError, match="the context is for the CPU"):
            ferrogemm.gemm(*arguments(0), context=Context.cpu())
        ferrogemm.gemm(*arguments(0, memory=1), options=Options(trust_pointers=True))
    """)
    assert len(found) == 1


def test_pinned_memory_and_that_of_peers_are_taken(launches):
    code = "ferrogemm.gemm(*arguments(0, memory=2)), ferrogemm.gemm(*arguments(0, memory=1))"
    assert len(launches(code, STAND_IN_PEERS="1")) == 2


def test_a_tensor_that_outreaches_its_allocation_is_refused(launches):
    code = """
        with pytest.raises(ferrogemm.InvalidArgumentError, match="b.data reaches from .* but its allocation only"):
            ferrogemm.gemm(*arguments(0, n=4097))
        ferrogemm.gemm(*arguments(0, n=4096))
    """
    assert len(launches(code, STAND_IN_ALLOCATION=str(4096 * 1024))) == 1


def test_the_streams_of_another_context_are_refused(launches):
    found = launches("""
        ferrogemm.gemm(*arguments(0))
        with pytest.raises(ferrogemm.UnsupportedError, match="the stream's CUDA context is not the primary"):
            ferrogemm.gemm(*arguments(0), stream=100)
        driver.cuCtxPushCurrent_v2(ctypes.c_void_p(100))
        for default in (0, 1, 2):
            with pytest.raises(ferrogemm.UnsupportedError, match="the current CUDA context is not the primary"):
                ferrogemm.gemm(*arguments(0), stream=default)
        ferrogemm.gemm(*arguments(0), stream=7), ferrogemm.gemm(*arguments(1))
        assert driver.stand_in_depth() == 1
    """)
    assert [(launch["gpu"], launch["stream"]) for launch in found] == [(0, 0), (0, 7), (1, 0)]


def test_a_green_context_gets_a_plan_for_its_sms_even_after_the_same_call_elsewhere(launches):
    whole, *green = launches("""
        product = arguments(0, 1, 576, 7168)
        ferrogemm.gemm(*product), ferrogemm.gemm(*product, stream=200)
        driver.cuCtxPushCurrent_v2(ctypes.c_void_p(200))
        ferrogemm.gemm(*product), ferrogemm.gemm(*arguments(0, 300, 576, 7168))
    """)
    assert whole["blocks"] > 8
    assert [(launch["green"], launch["blocks"] <= 8) for launch in green] == [(1, True)] * 3


def test_a_repeated_call_is_prepared_once_but_its_pointers_are_checked_again(launches):
    found = launches("""
        from dataclasses import replace

        def is_prepared(*product, **keywords):
            before = driver.stand_in_maps()
            ferrogemm.gemm(*product, **keywords)
            return driver.stand_in_maps() > before

        a, b, d = arguments(0)
        assert is_prepared(a, b, d) and not is_prepared(a, b, d, stream=5)
        assert is_prepared(a, b, d, c=d) and is_prepared(a, b, replace(d, dtype=DType.F16))
        assert is_prepared(a._replace(scales=replace(a.scales, strides=(1, 200))), b, d)
        assert not is_prepared(a, b, d)
        assert is_prepared(a, b, d, options=Options(batch_invariant=True))
        assert not is_prepared(a, b, d)
        os.environ["STAND_IN_FREED"] = "1"
        with pytest.raises(ferrogemm.InvalidArgumentError, match="d is in host memory"):
            ferrogemm.gemm(a, b, d)
    """)
    assert [launch["stream"] for launch in found] == [0, 5] + 6 * [0]


def test_every_operation_is_remembered_with_its_settings_and_its_workspace(launches):
    found = launches("""
        new, (a, b, d) = tensors(0), arguments(0, groups=(4,))
        [new(DType.F32, 1) for _ in range(9)]  # past those addresses
        _, down, _ = arguments(0, n=1024, k=2048, groups=(4,))
        layer = new(DType.BF16, 9, 1024), new(DType.I32, 9, 2), new(DType.F32, 9, 2), b, down, new(DType.BF16, 9, 1024)
        ids, first, second = new(DType.I32, 200), new(DType.UE8M0, 1 << 30), new(DType.UE8M0, 1 << 30)

        def is_prepared(operation, *arguments, **keywords):
            before = driver.stand_in_maps()
            operation(*arguments, **keywords)
            return driver.stand_in_maps() > before

        for operation, arguments, changes in [
            (ferrogemm.grouped_gemm, (a, b, d), [{"ids": ids}, {"ids": ids, "zero_padding": True}]),
            (ferrogemm.moe, layer, [{"workspace": first}, {"workspace": second}]),
            (ferrogemm.moe, layer, [{"workspace": first, "activation": ferrogemm.Swiglu(limit=7)}]),
        ]:
            assert [is_prepared(operation, *arguments, **each) for each in changes] == [True] * len(changes)
            assert not any(is_prepared(operation, *arguments, **each) for each in changes)
    """)
    assert len(found) == 2 * (2 + 3 * 4)


def test_a_call_with_new_pointers_is_not_prepared_again_but_they_are_checked(launches):
    found = launches("""
        from dataclasses import replace
        a, b, d = arguments(0)

        def is_prepared(address):
            before = driver.stand_in_maps()
            ferrogemm.gemm(a, b, replace(d, address=address))
            return driver.stand_in_maps() > before

        assert [is_prepared(d.address + 512 * step) for step in range(5)] == [True, True, False, False, False]
        assert is_prepared(d.address + 16)
        for address, message in [
            (b.data.address + 512, "d overlaps b.data"), (512, "d is in host memory"), (2**64 - 512, "address space")
        ]:
            with pytest.raises(ferrogemm.InvalidArgumentError, match=message):
                is_prepared(address)
        assert not is_prepared(d.address)
    """)
    assert len(found) == 7


def test_an_older_card_says_no_up_front(launches):
    code = """
        assert Context.cuda().info().path == "none"
        assert not ferrogemm.supports_gemm(*arguments(0))
        with pytest.raises(ferrogemm.UnsupportedError, match="compute capability 7.5, but .* need 8.0"):
            ferrogemm.gemm(*arguments(0))
    """
    assert launches(code, STAND_IN_CAPABILITY="75", FERROGEMM_PATH="portable") == []


@pytest.mark.parametrize("capability", [80, 86, 87, 89, 90, 100, 103, 110, 120, 121, 130])
@pytest.mark.parametrize("wanted", ["portable", "portable16"])
def test_every_card_gets_binaries_that_it_can_run(launches, capability, wanted):
    path = "portable16" if capability < 89 else wanted
    takes_ptx = capability in (87, 110, 130) or (capability > 90 and path == "portable16")
    code = f"""
        context, options = Context.cuda(), Options(dependent_launch=True)
        assert context.info().path == ferrogemm.device_info().path == "{path}"
        context.preload()
        for operands in KERNEL_FORMATS.values():
            for m in (1, 40, 4000):
                assert ferrogemm.explain_gemm(*arguments(0, m, **operands), context=context).path == "{path}"
                ferrogemm.gemm(*arguments(0, m, **operands), options=options, context=context)
        assert driver.stand_in_maps() == 0
        assert (driver.stand_in_compiled() > 0) == {takes_ptx}
    """
    found = launches(code, STAND_IN_CAPABILITY=str(capability), FERROGEMM_PATH=wanted)
    assert {launch["dependent"] for launch in found} == {capability >= 90 and path == "portable"}


def test_ptx_is_refused_where_the_driver_is_too_old_for_it(launches):
    code = """
        with pytest.raises(ferrogemm.UnsupportedError, match="needs a driver for CUDA 12.9, not 12.4"):
            Context.cuda(path="portable16")
        assert driver.stand_in_held() == 0
        ferrogemm.gemm(*arguments(0), context=Context.cuda(path="portable"))
    """
    assert len(launches(code, STAND_IN_CAPABILITY="120", STAND_IN_VERSION="12040")) == 1


@pytest.mark.parametrize("capability", ["120", "121"])
@pytest.mark.parametrize(
    ("failing", "words", "checks"), [("", "on a known answer", 1), ("cuLaunchKernelEx", "cuLaunchKernelEx failed", 0)]
)
def test_a_card_that_fails_its_check_takes_the_portable_path_and_says_why(launches, capability, failing, words, checks):
    code = f"""
        assert ferrogemm.device_info().path == "sm120"
        context = Context.cuda()
        info, plan = context.info(), ferrogemm.explain_gemm(*arguments(0), context=context)
        assert info.path == plan.path == "portable" and "{words}" in info.remark and info.remark in plan.text
        del os.environ["STAND_IN_FAIL"]
        ferrogemm.gemm(*arguments(0), context=context)
        ferrogemm._library.library.fg_context_destroy(context._handle)
        assert (driver.stand_in_depth(), driver.stand_in_held()) == (0, 0)
    """
    found = launches(code, STAND_IN_CAPABILITY=capability, STAND_IN_FAIL=failing)
    assert [launch["stream"] for launch in found] == [OWN_STREAM] * checks + [0]


@pytest.mark.parametrize("failing", ["cuMemAlloc_v2", "cuStreamSynchronize"])
def test_a_full_or_faulted_card_gets_no_context_and_a_way_round_the_check(launches, failing):
    code = f"""
        with pytest.raises(ferrogemm.DriverError, match="sm120 failed its check.*{failing}.*FERROGEMM_PATH=portable"):
            Context.cuda()
        assert (driver.stand_in_depth(), driver.stand_in_held()) == (0, 0)
        ferrogemm.gemm(*arguments(0), context=Context.cuda(path="portable"))
    """
    assert launches(code, STAND_IN_CAPABILITY="120", STAND_IN_FAIL=failing)[-1]["stream"] == 0


@pytest.mark.parametrize(("version", "dependent"), [("12020", 0), ("12030", 1)])
def test_dependent_launch_waits_for_a_driver_whose_graphs_know_it(launches, version, dependent):
    (launch,) = launches(
        "ferrogemm.gemm(*arguments(0), options=Options(dependent_launch=True))", STAND_IN_VERSION=version
    )
    assert launch["dependent"] == dependent


def test_a_slice_of_a_card_with_small_clusters(launches):
    assert len(launches("ferrogemm.gemm(*arguments(0, 1, 64, 16384))", STAND_IN_CLUSTER="2")) == 1


def test_a_reset_is_noticed_even_by_a_remembered_call(launches):
    found = launches("""
        ferrogemm.gemm(*arguments(0))
        os.environ["STAND_IN_RESET"] = "5"
        with pytest.raises(ferrogemm.InvalidArgumentError, match="GPU 0 was reset"):
            ferrogemm.gemm(*arguments(0))
        ferrogemm.gemm(*arguments(0), context=Context.cuda(0))
    """)
    assert len(found) == 2


def test_the_option_outranks_the_variable_which_must_name_a_path(launches):
    code = """
        with pytest.raises(ferrogemm.InvalidArgumentError, match='FERROGEMM_PATH: the path is "fast", but must be'):
            Context.cuda()
        assert Context.cuda(path="portable16").info().path == "portable16"
        assert Context.cpu().info().path == "cpu"
        with pytest.raises(ferrogemm.UnsupportedError, match="the path is hopper, but .* 8.9"):
            Context.cuda(path="hopper")
        os.environ["FERROGEMM_PATH"] = ""
        assert Context.cuda().info().path == "portable"
    """
    assert launches(code, STAND_IN_CAPABILITY="89", FERROGEMM_PATH="fast") == []


@pytest.mark.parametrize("function", ["cuModuleLoadData", "cuFuncSetAttribute", "cuLaunchKernelEx"])
def test_a_driver_error_is_reported_leaks_nothing_and_passes(launches, function):
    found = launches(f"""
        context = Context.cuda(1)
        os.environ["STAND_IN_FAIL"] = "{function}"
        with pytest.raises(ferrogemm.DriverError, match=r"{function} failed with an unknown error \\(4242\\)"):
            ferrogemm.gemm(*arguments(1), context=context)
        del os.environ["STAND_IN_FAIL"]
        ferrogemm.gemm(*arguments(1), context=context)
        context.preload()
        ferrogemm._library.library.fg_context_destroy(context._handle)
        assert (driver.stand_in_depth(), driver.stand_in_held()) == (0, 0)
    """)
    assert len(found) == 1


def test_a_driver_that_does_not_start_and_a_gpu_that_is_not_there(launches):
    found = launches("""
        with pytest.raises(ferrogemm.InvalidArgumentError, match="device is 2, but there are only 2 GPUs"):
            Context.cuda(2)
        os.environ["STAND_IN_FAIL"] = "cuInit"
        with pytest.raises(ferrogemm.NoDeviceError, match="no usable GPU: cuInit failed"):
            ferrogemm.gemm(*arguments(0))
    """)
    assert found == []
