import json

import pytest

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
        ("a.xlsx", "PK\x03\x04\0\0", "is not text"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, name, text, named):
    with pytest.raises(ConfigError, match=named):
        read(tmp_path, name, text)
