import json

import pyarrow
import pyarrow.parquet
import pytest
from tiny import byte_tokenizer

from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.prompts.files import load_prompts

TOKENIZER = byte_tokenizer()
CHAT = [{"role": "user", "content": "Café?"}]


def read(path, content=None, tokenizer=TOKENIZER, count=9):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [TOKENIZER.decode(ids) for ids in load_prompts(path, tokenizer, 258, count, 0)]


@pytest.mark.parametrize(
    "text",
    ["Café?\nb\u2028c\n", "\ufeffCafé?\r\n\r\n\ufeffb\u2028c", "Café? \rb\u2028c\r", "\n  Café?\t\nb\u2028c\n\n\n"],
)
def test_text_as_editors_save_it(tmp_path, text):
    assert read(tmp_path / "a.TXT", text) == ["Café?", "b\u2028c"]


def test_every_form_of_a_jsonl_line(tmp_path):
    answered = [*CHAT, {"role": "assistant", "content": "Yes."}]
    lines = ["a", {"text": "a"}, {"id": 1, "prompt": "a"}, {"prompt_token_ids": TOKENIZER("a")["input_ids"]}]
    lines += [CHAT, {"prompt": CHAT}, {"prompt": None, "messages": answered}]
    content = "\ufeff" + "\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    assert read(tmp_path / "a.jsonl", content) == ["a"] * 4 + ["[user]Café?[assistant]"] * 3


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_file_holds_an_array_or_one_prompt_or_lines(tmp_path, indent):
    ids, chat = TOKENIZER("a")["input_ids"], "[user]Café?[assistant]"
    for value, prompts in [
        (["a", {"prompt": "a"}, ids, CHAT, {"messages": CHAT}], ["a", "a", "a", chat, chat]),
        ([{"role": "teacher", "prompt": "a"}] * 2, ["a", "a"]),
        *((one, ["a"]) for one in ("a", ids, {"text": "a"})),
        (CHAT, [chat]),
    ]:
        assert read(tmp_path / "a.json", "\ufeff\r\n" + json.dumps(value, indent=indent) + "\r\n") == prompts
    assert read(tmp_path / "a.json", f'{json.dumps(CHAT)}\n"a"\n') == [chat, "a"]


def test_a_json_array_has_a_size_limit_and_lines_have_none(tmp_path, monkeypatch):
    monkeypatch.setattr("nvfp4_plugins.prompts.files.MAX_DOCUMENT", 20)
    assert read(tmp_path / "a.json", '"abc"\n' * 9) == ["abc"] * 9
    with pytest.raises(SettingError, match="longer than 20 characters: write one prompt per line"):
        read(tmp_path / "a.json", json.dumps(["abc"] * 9))


def with_template(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tool_calls_and_parts_reach_the_template(tmp_path, name):
    tokenizer = with_template(
        "{% for tool in tools or [] %}<{{ tool.function.name }}>{% endfor %}{% for m in messages %}[{{ m.role }}]"
        "{% for part in m.content or [] %}{{ part.text }}{% endfor %}"
        "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.name }}(){% endif %}{% endfor %}"
    )
    add = [{"type": "function", "function": {"name": "add"}}]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "2+3?"}]},
        {"role": "assistant", "content": None, "tool_calls": add},
        {"role": "ipython", "content": [{"type": "text", "text": "5"}]},
    ]
    row = {"prompt": messages, "tools": add}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert read(tmp_path / name, tokenizer=tokenizer) == ["<add>[user]2+3?[assistant]add()[ipython]5"]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"role": "User", "content": "a"}, "drops the role 'User'"),
        ({"role": "user", "content": [{"type": "text", "text": "a"}]}, "drops message 1, whose content is a list"),
        ({"role": "tool", "content": 5}, "rejects these messages"),
    ],
)
def test_what_a_template_drops_or_rejects_is_named(tmp_path, message, words):
    tokenizer = with_template(
        "{% for m in messages %}{% if m.role == 'tool' %}{{ '>' + m.content }}"
        "{% elif m.role == 'user' and m.content is string %}{{ m.content }}{% endif %}{% endfor %}:"
    )
    with pytest.raises(SettingError, match=words):
        read(tmp_path / "a.jsonl", json.dumps([message]), tokenizer)


def test_verls_parquet_is_read_no_further_than_needed(tmp_path):
    table = pyarrow.table({"data_source": ["x"] * 3, "prompt": [CHAT, CHAT, None]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", count=2) == ["[user]Café?[assistant]"] * 2
    with pytest.raises(SettingError, match="row 3"):
        read(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Café".encode("cp1252"), "save it as UTF-8"),
        ("a.txt", "ab".encode("utf-16"), "save it as UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), "save the file as UTF-8"),
        ("a.txt", "\n \n", "no prompts"),
        ("a.txt", "a" * 40000, "40,000 tokens"),
        ("a.txt", "a" * 2000000, "line 1 is longer"),
        ("a.csv", "a", "not one of"),
        ("a.parquet", "a", "arquet"),
        ("a.jsonl", '"a"\n{"prompt":\n"b"}', "line 2 is not one whole JSON value"),
        ("a.jsonl", '{"question": "a"}', "it has question"),
        ("a.jsonl", '[{"role": "user", "value": "a"}]', "line 1: a message of the role 'user' has no `content`"),
        ("a.jsonl", '"a \\ud83d"', "line 1: it holds .*ud83d.*half of a character"),
        ("a.jsonl", '[{"role": "user", "content": "\\ud83d"}]', "half of a character"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "given twice"),
        ("a.jsonl", '{"prompt": 12}', "line 1: '12' is not a text"),
        ("a.jsonl", '[{"prompt": "a"}, {"prompt": "b"}]', "an array of prompts belongs in a .json file"),
        ("a.json", '["a",\n"b",]', "not valid JSON: .*line 2"),
        ("a.json", '["a", {"question": "b"}]', "item 2: no value in a field"),
        ("a.json", "[]", "no prompts"),
        ("a.json", '["a"]'.encode("utf-16-le"), "save the file as UTF-8"),
        ("a.jsonl", "[1, 258]", "outside the model's vocabulary"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(SettingError, match=f"{name}: .*{message}"):
        read(tmp_path / name, content)


def test_without_a_file_or_a_tokenizer(tmp_path):
    assert len(set(read(None, count=99))) == 32 and read(None)[0].startswith("[user]Explain")
    assert read(None, tokenizer=None) == read(None, tokenizer=None) != read(None)
    with pytest.raises(SettingError, match="no tokenizer"):
        read(tmp_path / "a.txt", "a", tokenizer=None)
