"""The table that `make test-gpu` ends with. These need no GPU."""

from xml.etree import ElementTree

from tests.gpu.report import benchmark_rows, junit_rows, markdown

JUNIT = """
<testsuite>
  <testcase classname="tests.gpu.test_a" name="test_one"/>
  <testcase classname="tests.gpu.test_a" name="test_two"><failure message="a | b&#10;c"/></testcase>
  <testcase classname="tests.gpu.test_a" name="test_three"><skipped message="no bf16"/></testcase>
  <testcase classname="tests.gpu.test_a" name="test_four"><system-out>text</system-out></testcase>
</testsuite>
"""


def test_each_file_is_counted_and_each_test_that_did_not_pass_is_named():
    assert markdown(junit_rows(ElementTree.fromstring(JUNIT))).splitlines()[2:] == [
        "| gpu.test_a | 2 passed, 1 FAILED, 1 skipped |",
        "| gpu.test_a: test_three | skipped: no bf16 |",
        "| gpu.test_a: test_two | FAILED: a \\| b |",
    ]


def test_a_benchmark_that_fails_keeps_the_rows_of_its_tables():
    lines = ["| Case | Time | Peak |", "|---|---|---|", "| long | 1.2 | 3 MiB |", "A remark"]
    lines += ["| Optimizer | Time |", "| --- | --- |", "| AdamW | 1.5 |", "KeyError: 3"]
    assert benchmark_rows("speed", 1, lines) == [
        ("speed: long", "Time: 1.2; Peak: 3 MiB"),
        ("speed: AdamW", "Time: 1.5"),
        ("speed", "FAILED: KeyError: 3"),
    ]
