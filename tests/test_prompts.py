import csv
import io
import json

import pytest

from specray.api.messages import ChatMessage
from specray.errors import ConfigError
from specray.prompts import read_prompts

EXPECTED = [("code", "Sort a list, café; twice"), ("qa", "Why?")]
CSV = 'task,prompt\ncode,"Sort a list, café; twice"\nqa,Why?\n'


def read(folder, name, content, encoding="utf-8"):
    (folder / name).write_bytes(content.encode(encoding))
    return read_prompts(folder / name)


def brief(samples):
    return [(sample.task, sample.messages[-1]["content"]) for sample in samples]


@pytest.mark.parametrize(
    "shape",
    [
        lambda task, text: {"task": task, "prompt": text},
        lambda task, text: {"Category": task.upper(), "turns": [text, "And then?"]},
        lambda task, text: {"task": task, "messages": [{"role": "user", "content": text}]},
        lambda task, text: {
            "task": task,
            "body": {"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]},
        },
        lambda task, text: {
            "task": task,
            "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "So."}],
        },
    ],
    ids=["plain", "Spec-Bench", "OpenAI", "OpenAI batch", "ShareGPT"],
)
def test_each_shape_reads_as_lines_and_as_an_array(tmp_path, shape):
    rows = [shape(*each) for each in EXPECTED]
    assert (
        brief(read(tmp_path, "a.jsonl", "\r\n\r\n".join(map(json.dumps, rows)), "utf-8-sig"))
        == EXPECTED
    )
    assert brief(read(tmp_path, "a.json", json.dumps(rows, indent=2))) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.replace("\n", "\r\n"),
        CSV.replace("\nqa", "\n\n,\nqa"),
        'sep=;\nTASK; Prompt \ncode;"Sort a list, café; twice"\nqa;Why?',
        "Our prompts\n\nPrompt\tTask\t\nSort a list, café; twice\tCode\t\nWhy?\tQa.\t\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert brief(read(tmp_path, "a.CSV", text, encoding)) == EXPECTED


def test_plain_text_is_a_prompt_a_line(tmp_path):
    samples = read(tmp_path, "a.txt", "{one}, two\r\n \r\nthree\n")
    assert [(each.line, *brief([each])[0]) for each in samples] == [
        (1, "all", "{one}, two"),
        (3, "all", "three"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"answer": "b"}', "line 2: no prompt"),
        ("a.jsonl", '{"prompt": 7}', "line 1: a prompt must be text"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": ""}\n]', "line 3: no prompt"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: not valid JSON"),
        ("a.csv", 'task,prompt\nqa,"a\nb"\nqa,c, d', "line 4: 3 cells under 2 headings"),
        ("a.csv", 'task,prompt\nqa,a\nqa,"b\nqa,c', "line 3: not valid CSV"),
        ("a.csv", "task,prompt\nqa,", "line 2: no prompt"),
        ("a.csv", "a,b\n1,2", "no column is headed prompt"),
        ("a.txt", "\n\n", "holds no prompts"),
        ("a.txt", "", "holds no prompts"),
        ("a.xlsx", "PK\x03\x04\0\0", "is not text"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, name, text, named):
    with pytest.raises(ConfigError, match=named):
        read(tmp_path, name, text)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "header",
    [["prompt"], ["task", "prompt"], ["Prompt", "cost, in cents"], ["user's id", "text", "it's"]],
)
def test_a_prompt_may_hold_every_separator(tmp_path, delimiter, quoting, header):
    delimiter = delimiter if len(header) > 1 else ","
    prompts, table = ["a; b; c", "'d'|'e'\t'f'", 'g, "h"\ni'], io.StringIO()
    rows = [
        [text if name.lower() in ("prompt", "text") else "x" for name in header] for text in prompts
    ]
    csv.writer(table, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    assert [text for _, text in brief(read(tmp_path, "a.csv", table.getvalue()))] == prompts


@pytest.mark.parametrize("text", ["£5", "a naïve one", "Hyvää päivää, äiti", "„groß“ ½ × ¾"])  # noqa: RUF001
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "cp1252"])
def test_a_short_text_is_read_right_and_only_windows_1252_is_remarked_on(
    tmp_path, caplog, text, encoding
):
    assert brief(read(tmp_path, "a.txt", text, encoding)) == [("all", text)]
    assert len(caplog.records) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("Où ?\nWhy?\n".encode() + "café\n".encode("cp1252"), "'OÃ¹ café'"),
        ("Why?\nSay почему".encode("cp1251"), "'ïî÷åìó'"),
        ("空は、なぜ青いのですか。".encode("shift_jis"), "it has the words"),
    ],
)
def test_no_file_is_misread_in_silence(tmp_path, caplog, content, shown):
    (tmp_path / "a.txt").write_bytes(content)
    read_prompts(tmp_path / "a.txt")
    assert shown in caplog.text
    assert "cannot be read: save all of it in UTF-8" in caplog.text


def test_text_parts_are_joined_as_the_api_joins_them(tmp_path):
    message = {"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}
    (sample,) = read(tmp_path, "a.jsonl", json.dumps({"messages": [message]}))
    assert sample.messages[0]["content"] == ChatMessage(**message).content == "a\nb"


def test_calls_and_their_results_stay_in_the_conversation(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": '{"sky": "blue"}', "tool_call_id": "1"},
    ]
    saved = [*messages[:2], messages[2] | {"content": {"sky": "blue"}}]
    row = {"messages": [*saved, {"role": "assistant", "content": "Fine."}]}
    assert read(tmp_path, "a.jsonl", json.dumps(row))[0].messages == messages
