"""Our calls, and our stand-ins' signatures, against the real torch_npu wheel."""

import ast
import inspect
import re

import pytest
import torch
import yaml

from standins.ascend import OPERATOR_NAMES, Operators, Runtime, emulate_chip
from support.vendor_checks import assert_conforms, assert_llama_matches
from support.wheels import real_parameters, wheel

pytestmark = pytest.mark.wheels
ATB_NAMES = {name for name in OPERATOR_NAMES if name.startswith("_")}


@pytest.fixture(scope="module", params=["2.11.0", "2.15.0.post1"])
def read(request):
    archive = wheel(f"torch-npu=={request.param}")
    return lambda path: archive.read(f"torch_npu/{path}").decode()


@pytest.fixture(scope="module")
def schemas(read):
    entries = yaml.safe_load(read("csrc/aten/npu_native_functions_by_codegen.yaml"))["custom"]
    return {entry["func"].partition("(")[0]: entry["func"] for entry in entries}


@pytest.fixture(scope="module")
def calls(checkpoints):
    runtime = Runtime()
    with emulate_chip("A2", runtime):
        assert_conforms("npu", "ascend", [torch.bfloat16])
        assert_llama_matches(checkpoints, "npu")
    with emulate_chip("310P", runtime):
        assert_conforms("npu", "ascend")
    return [(name, *call) for (name, *_), call in runtime.log.items() if name not in ATB_NAMES]


def binds(schema, *args, **kwargs):
    try:
        return torch._C._check_schema_allow_fake_script_object(torch._C.parse_schema(schema), *args, **kwargs)
    except RuntimeError:
        return False


def test_torch_binds_our_calls_to_the_real_schemas(schemas, calls):
    assert {name for name, *_ in calls} >= {*OPERATOR_NAMES, "npu_fused_infer_attention_score.out"} - ATB_NAMES
    for name, args, kwargs in calls:
        if name.endswith(".out"):  # the file names the outputs one by one, and the built operator takes a list
            kwargs = dict(kwargs)
            kwargs["attention_out"], kwargs["softmax_lse"] = kwargs.pop("out")
        assert binds(schemas[name], *args, **kwargs), name
        assert not binds(schemas[name], *args, **kwargs, misspelt=1), name


def test_the_out_overload_takes_a_list(read):
    sources = read("npu/graphs.py") + read("npu/_npugraph_handlers/ifa_handler.py")
    assert re.search(r'kwargs\["out"\] = \[output, softmax_lse\]', sources)


@pytest.mark.parametrize("name", sorted(set(OPERATOR_NAMES) - ATB_NAMES))
def test_standins_have_the_real_order_and_defaults(schemas, name):
    real = torch._C.parse_schema(schemas[name]).arguments
    _, *own = inspect.signature(getattr(Operators, name)).parameters.values()
    for position, parameter in enumerate(own):
        if parameter.kind is parameter.KEYWORD_ONLY:
            [argument] = [each for each in real if each.name == parameter.name]
        else:
            argument = real[position]
            assert not argument.kwarg_only
            assert parameter.kind is parameter.POSITIONAL_ONLY or argument.name == parameter.name
        assert parameter.default == (argument.default_value if argument.has_default_value() else parameter.empty)


def test_the_atb_operators_exist(read):
    """Their schemas are not in the wheel in any readable form."""
    listed = re.search(r"^API_LIST = (\[.*?\])", read("op_plugin/atb/_atb_ops.py"), re.DOTALL | re.MULTILINE)
    assert set(ast.literal_eval(listed[1])) >= ATB_NAMES


def test_the_graph_interface(read):
    graphs = read("npu/graphs.py")
    for name in (name for name in dir(Runtime) if name.startswith("graph_task_")):
        assert real_parameters(graphs, name)[0] == list(inspect.signature(getattr(Runtime, name)).parameters)[1:]
        assert name in read("npu/__init__.py")
    assert "pool" in real_parameters(graphs, "NPUGraph.capture_begin")[0]
    assert "from torch_npu._C import _weak_ref_tensor" in graphs
    for method in ("wait", "reset", "record"):
        assert real_parameters(read("npu/streams.py"), f"ExternalEvent.{method}")[0] == ["self", "stream"]
    assert real_parameters(read("npu/utils.py"), "get_cann_version")[0] == ["module"]
