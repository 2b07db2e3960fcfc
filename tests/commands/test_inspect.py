"""The `dump` and `check` commands."""

import json
import re

from tests.support import SHARED, needs_shared

LOG_PREFIX = "[   GraphDumper  ] "


def test_dump_in_each_format(cli, project):
    forward = [
        "{",
        "    %3 =   @0_FullyConnected(  %0,  %1,  %2)",
        "    %6 =   @1_FullyConnected(  %3,  %4,  %5)",
        "    %7 =   @2_Softmax(  %6)",
        "}",
    ]
    assert cli("dump", "m.tflite").out.splitlines() == [LOG_PREFIX + line for line in forward]
    backward = cli("dump", "m.tflite", "--backward", "--freeze", 0).out.splitlines()[4:-1]
    assert [line.removeprefix(LOG_PREFIX).strip() for line in backward] == [
        "%9 =   @3_CategoricalCrossentropyLoss(  %7,  %8)",
        "d%6 =   @3_CategoricalCrossentropyLossGrad(  %6,  %8)",
        "d%4,  d%5 =   @1_FullyConnectedGrad(  d%6)",
    ]
    table = cli("dump", "m.tflite", "--format", "table").out
    assert re.search(r"@0_FullyConnected +%3 \[1,8\] +float32 +56 +96", table)
    document = json.loads(cli("dump", "m.tflite", "--format", "json").out)
    assert [tensor["index"] for tensor in document["tensors"] if tensor["trains"]] == [1, 2, 4, 5]
    assert 'op0 -> op1 [label="%3 [1,8]"]' in cli("dump", "m.tflite", "--format", "dot").out


@needs_shared
def test_the_example_mobilenet_has_the_same_dump_as_upstreams(cli, mobilenet):
    expected = (SHARED / "upstream/mobilenetv2.dump.txt").read_text()
    assert cli("dump", mobilenet).out.startswith(expected)


def test_check_with_a_teacher_refuses_a_new_head(cli, project):
    arguments = ["m.tflite", "--teacher", "m.tflite", "--num-classes", 2]
    assert "without --num-classes" in cli("check", *arguments, status=2).err
