import json
import pickle

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from rlvlm.data.media.loading import load_media
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow, UserError
from rlvlm.settings.data import ColumnSettings, DataSettings, LimitSettings

CSV = 'question,answer\n"Café, or\ntea?",007\nWhere?,NA\nHow much?,1.50\n'
PAIRS = [("Café, or\ntea?", "007"), ("Where?", "NA"), ("How much?", "1.50")]
RECORDS = [{"question": "Café?", "answer": a} for a in ("007", 7, 1.5, "2024-01-01", ["x"], None)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("asked the Hub"))
    monkeypatch.chdir(tmp_path)


def opened(source, **settings):
    return open_rows(source, DataSettings(**settings), "data.train")


def saved(name, content, **settings):
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(content if isinstance(content, bytes) else content.encode())
    return opened(name, **settings)


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace("\nWhere", "\rWhere"),
        CSV.replace("\nWhere", "\n\ufeffquestion,answer\nWhere"),
        CSV.replace("\nWhere", "\n\n,\nWhere") + "\n\n",
        "Question\nExported today, by me\n\n" + CSV,
        CSV.replace("question,answer", " Question , ANSWER "),
        'sep=;\nquestion;answer;\n"Café, or\ntea?";007;\nWhere?;NA;\nHow much?;1.50;',
        'question\tanswer\n"Café, or\ntea?"\t007\nWhere?\tNA\nHow much?\t1.50\n',
    ],
)
def test_csv_as_people_save_it(content):
    assert [(row.prompt, row.answer) for row in saved("mes données [1].csv", content)] == PAIRS


def test_another_encoding_is_named_not_guessed():
    with pytest.raises(BadRow, match="data.encoding"):
        saved("a.csv", CSV.encode("cp1252"))[0]
    assert opened("a.csv", encoding="cp1252")[0].prompt == PAIRS[0][0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("stated", ["utf-8", "cp1252", "utf-16"])
def test_a_byte_order_mark_overrules_the_setting(encoding, stated):
    line = '\ufeff{"prompt": "上\u2028é", "answer": [NaN, 1180591620717411303424]}'
    (row,) = saved("a.jsonl", line.encode(encoding), encoding=stated)
    assert (row.prompt, repr(row.answer)) == ("上\u2028é", repr([float("nan"), 2**70]))


@pytest.mark.parametrize("name, text", [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", "[{}]")])
@pytest.mark.parametrize(
    "actual, stated",
    [("utf-16-le", "utf-8"), ("utf-32-be", "utf-8"), ("utf-8", "utf-32"), ("utf-8", "hex")],
)
def test_a_wrong_encoding_stops_the_file(name, text, actual, stated):
    with pytest.raises(UserError, match="data.encoding"):
        saved(name, text.encode(actual), encoding=stated)


@pytest.mark.parametrize(
    "content",
    [
        "text,label\nWhat time is it?,question\nHello,greeting\n",
        "text;label\nHello;greeting\nwhen;Query\n",
        "Title\n\ntext,label,kind\nWhat is this?,question,image\nHello,greeting,none\n",
        "label,text\nquestion,What time is it?\ngreeting,Hello\n",
        'text,label\n"One\nQuestion\nmore",a\nHello,greeting\n',
        "text,label\nHello,a; question\nBye,b\n",
        "text\nHello\nquestion\n",
    ],
)
def test_a_row_is_not_taken_for_the_header(content):
    with pytest.raises(UserError, match="no prompt found.* The columns are (label, )?text"):
        saved("a.csv", content)
    assert len(list(opened("a.csv", columns=ColumnSettings(prompt="text")))) == 2


@pytest.mark.parametrize(
    "content",
    [
        "Author,Jane\nquestion,answer\na,1",
        "Author,Jane\n\nid,question\n1,a",
        "Author,Jane\nid,question\n1,a\n2,What is it?",
        "Date,2024-01-01\nid,question\n1,a",
        "My data, first draft\nid,question\n1,a",
        "Input,,Output\nid,question,label\n1,a,b",
        "Question\nquestion,Is it hard?\na,no",
    ],
)
def test_a_title_of_several_cells_is_passed_over(content):
    assert saved("a.csv", content)[0].prompt == "a"


def test_an_ambiguous_header_is_named_and_can_be_settled():
    with pytest.raises(UserError, match="on line 1.*Author, Jane.*header is line 2"):
        saved("a.csv", "Author,Jane\nid,question\n1,a")
    assert opened("a.csv", columns=ColumnSettings(prompt="question"))[0].prompt == "a"


def test_csv_cells_may_spell_lists(tmp_path):
    rows = saved("a.csv", "question,images\nWhich?,\"['a.png', 'b.png']\"\nWhy?,\n")
    assert [row.images for row in rows] == [[str(tmp_path / "a.png"), str(tmp_path / "b.png")], []]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.jsonl", JSONL.replace("\n", "\r")),
        ("a.jsonl", JSONL.replace(", ", ",\r")),
        ("a.json", json.dumps(RECORDS[:2]) + json.dumps(RECORDS[2:])),
        ("a.json", JSONL),
        ("a.json", "\ufeff" + json.dumps(RECORDS, indent=2, ensure_ascii=False)),
        ("a.json", json.dumps({"version": 1, "data": RECORDS})),
        ("a.jsonl", "\n".join(json.dumps(record, indent=1) for record in RECORDS)),
    ],
)
def test_json_keeps_the_type_of_each_answer(name, content):
    rows = pickle.loads(pickle.dumps(saved(name, content)))
    assert repr([row.columns for row in rows]) == repr(RECORDS)


@pytest.mark.parametrize(
    "name, content, line, cause",
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n{"prompt": "c"}', 3, "isn't valid JSON"),
        (
            "a.jsonl",
            '{"prompt": "a"}\n{"prompt": 1, "prompt": 2}\n{"prompt": "c"}',
            2,
            "two values",
        ),
        ("a.json", '[\n{"prompt": "a"},\n3,\n{"prompt": "c"}]', 3, "not an object"),
        ("a.csv", 'prompt,answer\n"a\na",1\nb,1,234\nc,3', 4, "3 cells, but the header has 2"),
        ("a.csv", 'prompt,answer\na,1\n"b" b,2\nc,3', 3, "quotes"),
        ("a.csv", f"prompt\na\n{'b' * 200_000}\nc", 3, "data.limits.row_mb"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\xe9"}\n{"prompt": "c"}', 2, "data.encoding"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_one_bad_row(name, content, line, cause):
    rows = saved(name, content, limits=LimitSettings(row_mb=0.1))
    with pytest.raises(BadRow, match=cause):
        rows[1]
    assert (rows.where(1), rows[2].prompt) == (f"row 1 ({name}, line {line})", "c")


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.jsonl", "\n", "no rows"),
        ("a.csv", "Title\nbody;label\na;b", "The columns are body, label"),
        ("a.csv", "prompt,answer,answer\na,1,2", "'answer' twice"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "quote on line 2"),
        ("a.json", '[{"prompt": "a"},\n{"prom', "line 2 isn't valid JSON"),
        ("a.json", '[{"prompt": "a"},', "cut short"),
        ("a.parquet", "PAR1", "can't be read as Parquet"),
        ("a.xlsx", "PK", "ends in one of"),
    ],
)
def test_an_unusable_file_is_named(name, content, cause):
    with pytest.raises(UserError, match=cause) as error:
        saved(name, content)
    assert "data.train" in str(error.value) and name in str(error.value)


@pytest.mark.parametrize("name", ["data/a.jsonl", "data/a", "data/*.csv", "data/a.csv@train"])
def test_a_missing_file_is_not_sought_on_the_hub(name):
    with pytest.raises(UserError, match="no such file|no file matches"):
        opened(name)


def test_a_hub_id_names_its_config_and_split(monkeypatch):
    def load_dataset(name, config, split):
        return datasets.Dataset.from_list([{"prompt": f"{name} {config} {split}"}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert opened("org/sums:main@test[:5]")[0].prompt == "org/sums main test[:5]"


def test_files_join_in_order_and_paths_start_beside_each(tmp_path):
    for name in "ba":
        (tmp_path / name).mkdir()
        saved(f"{name}/data.json", json.dumps({"prompt": name, "image": "x.png"}, indent=1))
    saved("c.csv", CSV)
    rows = opened(["*/data.json", "c.csv"])
    assert [rows[i].images for i in (0, 1)] == [[str(tmp_path / n / "x.png")] for n in "ab"]
    assert (len(rows), rows[3].index, rows.where(3)) == (5, 3, "row 3 (c.csv, line 4)")
    assert rows.schema == (
        "prompt: prompt, images: image, answer: none; prompt: question, answer: answer"
    )


def test_parquet_nulls_are_ignored_and_type_decides(tmp_path, capfd):
    parts = [{"type": "video", "video": "/v.mp4", "fps": 4.0}, {"type": "text", "text": "Why?"}]
    records = [{"prompt": [{"role": "user", "content": content}]} for content in (parts, parts[1:])]
    (tmp_path / "data").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "data/a [1].parquet")
    video, words = opened("data/a [1].parquet")
    assert video.messages[0]["content"] == [{"type": "video"}, parts[1]]
    assert (video.videos[0].source, video.videos[0].options) == ("/v.mp4", {"fps": 4})
    assert (words.messages, words.videos) == (records[1]["prompt"], [])
    assert len(list((tmp_path / "data").iterdir())) == 1
    assert capfd.readouterr() == ("", "")


def test_parquet_with_a_column_twice_is_refused():
    pyarrow.parquet.write_table(pyarrow.table([["a"], ["b"]], names=["prompt"] * 2), "a.parquet")
    with pytest.raises(UserError, match="'prompt' twice"):
        opened("a.parquet")


def test_datasets_keep_their_images_undecoded():
    pictures = [Image.new("RGB", (4, 4), "red"), None]
    dataset = datasets.Dataset.from_dict({"problem": ["a", "b"], "image": pictures})
    dataset.to_parquet("a.parquet")
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk("saved")
    for source in (dataset, "a.parquet", "saved@train", "saved/train"):
        first, second = opened(source)
        assert isinstance(first.images[0], bytes) and second.images == []
        assert load_media(first, DataSettings()).images[0].getpixel((0, 0)) == (255, 0, 0)
    assert opened(dataset.select([1]))[0].prompt == "b"
    assert opened(dataset.with_transform(lambda batch: {"prompt": ["c"]}))[0].prompt == "c"
    with pytest.raises(UserError, match="its splits are train, test"):
        opened("saved")


def test_a_datasets_json_feature_keeps_mixed_answers():
    features = datasets.Features(prompt=datasets.Value("string"), answer=datasets.Json())
    columns = {"prompt": ["a", "b", "c"], "answer": [7, "007", {"x": 1}]}
    dataset = datasets.Dataset.from_dict(columns, features)
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    for source in (dataset, "a.parquet", "saved"):
        assert [row.answer for row in opened(source)] == [7, "007", {"x": 1}]
