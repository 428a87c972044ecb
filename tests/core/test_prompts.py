import json

import pyarrow
import pyarrow.parquet
import pytest
from tiny import byte_tokenizer

from nvfp4_plugins.diagnosis.prompts import load_prompts
from nvfp4_plugins.errors import SettingError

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
        ("a.jsonl", '[{"role": "User", "content": "a"}]', "line 1: the role 'User' is not one of"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "given twice"),
        ("a.jsonl", '{"prompt": 12}', "line 1: '12' is not a text"),
        ("a.json", '[{"prompt": "a"}, {"prompt": "b"}]', "each chat message needs"),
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
