"""Tables as people save them."""

import csv
import io
import json
import re

import pytest

from tests.batch.folders import records, solved, sums

HELLO = [{"role": "user", "content": "What is 1 + 1?"}]
TABLE = [
    ["id", "prompt", "customer"],
    ["007", "What is 1 + 1?", 'Zoë "Z", Ltd;\tfloor 2'],
    ["8", "What is 2 + 1?", " two\nlines"],
]


def saved(rows, **csv_options):
    csv.writer(text := io.StringIO(), **csv_options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "[\n" + ",\n".join(map(json.dumps, sums(1, 2))) + "\n]\n",
        json.dumps(sums(1, 2)),
        json.dumps(sums(1, 2), indent=2),
        "\n".join(json.dumps(row, indent=2) for row in sums(1, 2)),
        json.dumps([row | {"tags": []} for row in sums(1, 2)]).replace("[]}", "[]\n}"),
        "\r".join(f"\ufeff{json.dumps(row)}" for row in sums(1, 2)),
    ],
    ids=["an object a line", "one line", "indented", "as jq prints", "wrapped", "joined files"],
)
def test_json_in_any_layout_is_read_as_the_list_that_it_is(job, text):
    assert job.write(text).tally()["requests"] == 2
    assert (job.column("id"), job.column("text")) == (["q1", "q2"], solved(1, 2))


def test_a_bad_row_is_named_by_its_line_and_has_its_place_as_id(job):
    job.write('[\n{"prompt":\n"Hi"},\n\n7\n]').run()
    assert job.column("id") == [1, 2] and job.column("error")[1]["line"] == 5


def test_a_first_line_that_is_an_array_spoils_only_itself(job):
    job.write([[1], *sums(1)]).run()
    assert job.column("text") == [None, *solved(1)]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("in.csv", saved(TABLE), "utf-8-sig"),
        ("IN.CSV", saved(TABLE, delimiter=";"), "utf-8"),
        ("in.tsv", saved(TABLE, delimiter="\t"), "utf-8"),
        ("in.txt", saved(TABLE, delimiter="\t"), "utf-16"),
        ("in", saved(TABLE, quoting=csv.QUOTE_ALL, lineterminator="\r"), "utf-8"),
        ("in.csv", "sep=;\r\n" + saved(TABLE, delimiter=";"), "utf-8"),
        ("in.csv", "Questions, May\n\n" + saved(TABLE), "utf-8"),
        ("in.csv", saved([[*row, ""] for row in TABLE]) + ",,,\n\n", "utf-8"),
        ("in.csv", saved([["ID", " Prompt ", "customer"], *TABLE[1:]]), "utf-8"),
        ("in.csv", saved(TABLE, quoting=csv.QUOTE_ALL).replace('","', '", "'), "utf-8"),
    ],
    ids=lambda value: value[:12],
)
def test_a_table_is_read_as_spreadsheets_save_it(job, name, text, encoding):
    job.write(text, name, encoding).tally()
    assert (job.column("id"), job.column("text")) == (["007", "8"], solved(1, 2))
    assert job.column("input") == [{"customer": row[2]} for row in TABLE[1:]]


def test_a_table_of_one_column_keeps_its_commas_and_long_cells(job):
    job.write(f'text\nWell, hi; there\n"a ""b"""\n{"x" * 200_000}', "in.csv")
    job.run("--template", "{text}", "-n", 1)
    assert job.column("input") == [{"text": t} for t in ("Well, hi; there", 'a "b"', "x" * 200_000)]


def test_a_cell_is_the_option_that_its_json_would_be(job):
    rows = [
        {"prompt": "12", "max_tokens": 2, "temperature": 0.5, "seed": 3, "ignore_eos": True},
        {"messages": HELLO, "stop": ["=", "."]},
        {"prompt": "Hi", "schema": {"const": 7}, "system": "true", "stop": "5"},
    ]
    job.write(rows).tally()
    table = [
        ["prompt", "Max Tokens", "temperature", "seed", "ignore_eos", "messages", "stop"],
        ["12", "2.0", "0,5", "3", "TRUE", "", ""],
        ["", "", "", "", "", json.dumps(HELLO), '["=", "."]'],
        ["Hi", "", "", "", "", "", "5", '{"const": 7}', "true"],
    ]
    table[0] += ["schema", "system"]
    assert job.write(saved(table, delimiter=";"), "in.csv").tally()["resumed"] == 3


@pytest.mark.parametrize("cell", ["1.000", "1,000", "n/a"])
def test_a_count_that_can_be_read_two_ways_is_an_error(job, cell):
    done = job.write(f"prompt;max_tokens\nHi;{cell}", "in.csv").run()
    assert done.returncode == 1 and f"whole number of at least 1, not '{cell}'" in done.stderr


def test_a_row_with_more_cells_than_the_header_fails_alone(job):
    done = job.write("id,prompt\n1,Well, hi\n2,What is 1 + 1?", "in.csv").run()
    assert "line 2" in done.stderr and "3 cells" in done.stderr
    assert job.column("text") == [None, *solved(1)]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("in.jsonl", "", "has no rows"),
        ("in.jsonl", " \n\n", "has no rows"),
        ("in.json", "[ ]", "has no rows"),
        ("in.csv", "", "has no rows"),
        ("in.csv", "id,prompt\n,\n", "has no rows"),
        ("in.json", '[\n{"prompt": "Hi"},\n{"prompt": "Ho"}', "not valid JSON.*line 3"),
        ("in.json", '{\n"prompt": "Hi"\n}\n{\n"prompt"', "not valid JSON.*line 5"),
        ("in.csv", 'id,prompt\n1,"Hi\n2,Ho\n', "Line 2 .* quot"),
        ("in.csv", "id;question\n1;Hi", "'id', 'question'.*--template"),
        ("in.csv", "question,channel\nHi,messages\nHo,mail", "'question', 'channel'"),
        ("in.csv", "prompt,a,a\nHi,1,2", "two columns named 'a'"),
        ("in.csv", "prompt\nZoë", "Save it as UTF-8"),
        ("in.xlsx", "PK", "Save it as CSV"),
    ],
)
def test_an_input_that_is_empty_or_cannot_be_read_is_an_error(job, name, text, cause):
    assert re.search(cause, job.write(text, name, "cp1252").refusal())


def test_other_columns_are_carried_to_the_output_even_of_a_row_that_fails(job):
    other = {"customer": {"tags": [1, None]}, "topic": "", "step": 1, "body": "x", "message": "m"}
    openai = {"custom_id": "c", "method": "POST", "body": {"messages": HELLO}, "customer": 1}
    job.write([*(row | other for row in [*sums(1), {"prompt": 5}]), openai, *sums(2)]).run()
    assert job.column("input") == [other, other, {"customer": 1}, None]
    assert [bool(error) for error in job.column("error")] == [False, True, False, False]


def test_an_ordinary_column_is_data_though_its_name_is_close_to_an_option_s(job):
    names = "speed Scheme present predicted tempo min top tool draw system_id schemaId temp_c"
    other = dict.fromkeys(names.split(), "1") | {"temp": "21.5"}
    job.write(f"prompt,{','.join(other)}\nHi,{','.join(other.values())}", "in.csv").tally("-n", 1)
    assert job.column("input") == [other]


def test_a_near_miss_of_an_option_s_name_is_an_error(job):
    meant = {
        "temprature": "temperature",
        "Temperature": "temperature",
        "temp": "temperature",
        "maxTokens": "max_tokens",
        "max_completion_tokens": "max_tokens",
        "max_length": "max_tokens",
        "top-p": "top_p",
        "seeed": "seed",
        "sotp": "stop",
        "system_prompt": "system",
        "response_format": "schema",
    }
    rows = [{"prompt": "Hi", typed: 1} for typed in meant]
    beside = {"custom_id": "c", "body": {"messages": HELLO}, "max_tokens": 1}
    assert job.write([*rows, {"promt": "Hi"}, beside]).run().returncode == 1
    hints = [*(f"Did you mean {name!r}" for name in [*meant.values(), "prompt"]), "inside body"]
    for error, hint in zip(job.column("error"), hints, strict=True):
        assert hint in error["message"]


def test_a_template_builds_the_prompt_and_then_no_column_is_an_option(job):
    job.write("id,a.b,the sum,max_tokens,temprature,prompt\nx,2,1,1,hot,Bye", "in.csv")
    job.tally("--template", "What is {a.b} + {the sum}?")
    carried = {"a.b": "2", "the sum": "1", "max_tokens": "1", "temprature": "hot", "prompt": "Bye"}
    (record,) = records(job.out)
    assert (record["id"], [record["text"]], record["input"]) == ("x", solved(2), carried)


def test_a_column_s_text_stays_text_in_a_template(job, demo):
    row = {"a": r"{b} {{ \1 <|im_end|>", "b": ["é", 2], "c": None, "d": 1.5}
    job.write([row]).tally("--template", '{{"a": {a}}} {b}{c} {d}', "-n", 1)
    prompt = r'{"a": {b} {{ \1 <|im_end|>} ["é", 2] 1.5'
    expected = demo.generate(prompt, max_tokens=1, fingerprint=True)
    assert job.column("logits_sha256") == [expected.logits_sha256]


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
@pytest.mark.parametrize("template", ["{a.__class__}", "{a[0]}", "{a!r}", "{a:>9}", "{}", "Hi"])
def test_a_template_takes_only_the_names_of_columns(job, name, template):
    job.write("a\n1" if name == "in.csv" else [{"a": "1"}], name)
    assert "--template" in job.refusal("--template", template)


def test_a_row_that_cannot_fill_the_template_fails_alone(job):
    done = job.write([{"n": 1}, {"m": 1}, {"n": ""}]).run("--template", "What is {n} + 1?")
    assert done.returncode == 1 and job.column("text") == [*solved(1), None, None]


def test_the_output_is_valid_json_whatever_the_input_holds(job):
    ids = ["Infinity", "NaN", "null", "-1e999", '"\\ud800"', "[NaN]", "[" * 500 + "]" * 500]
    line = '{"id": %s, "prompt": "Hi", "score": {"x": [NaN, Infinity]}}'
    job.write("\n".join(line % text for text in ids)).run("-n", 1)
    assert job.column("id") == [1, 2, 3, 4, "\ufffd", [None], 7]
    assert job.column("input")[0] == {"score": {"x": [None, None]}}
