import csv
import datetime
import io
import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmem.data.audio import read_audio
from nbmem.data.delimited import split_cells
from nbmem.data.examples import UnusableError
from nbmem.data.text import read_text
from nbmem.errors import InputError

ROWS = [
    ("a.wav", "007"),
    ("b.wav", "NA"),
    ("c.wav", "null"),
    ("été.wav", '"Très bien," she said; twice'),
    ("e e.wav", "<b>$x$</b> and a back\\slash"),
]
HEADER = ("file_name", "transcription")


def written(rows, **options):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n", **options).writerows(rows)
    return stream.getvalue()


def joined(separator, rows):
    return "".join(separator.join(row) + "\n" for row in rows)


def renamed(pattern):
    return written([HEADER, *((pattern.format(name), text) for name, text in ROWS)])


def read(path):
    listing = read_audio(str(path), min_s=0.1, max_s=30)
    return [(Path(clip.file).name, clip.text) for clip in listing.examples], [skip.reason for skip in listing.skipped]


@pytest.fixture
def folder(tmp_path, write_tone):
    for name, _ in ROWS:
        write_tone(f"wavs/{name}")
    return tmp_path


CLEAN = renamed("wavs/{}")
RECORDS = [{"key": "k", "wav": name, "txt": text} for name, text in ROWS]
FORMS = {
    "clean": CLEAN,
    "semicolons": written([HEADER, *ROWS], delimiter=";"),
    "quoted tabs": written([HEADER, *ROWS], delimiter="\t"),
    "unquoted tabs": joined("\t", [HEADER, *ROWS]),
    "quoted pipes": written([HEADER, *ROWS], delimiter="|"),
    "f5": joined("|", [("audio_file", "text"), *ROWS]),
    "ljspeech": joined("|", [(name[:-4], text, text) for name, text in ROWS]),
    "ljspeech through a spreadsheet": written([(name[:-4], text, text) for name, text in ROWS], delimiter=";"),
    "speaker in the middle": joined("|", [(name, "12", text) for name, text in ROWS]),
    "no-break spaces": CLEAN.replace("she said", "she\xa0said"),
    "all quoted": written([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "nothing quoted": joined(",", [HEADER, *ROWS]),
    "no header": written(ROWS),
    "no header, nothing quoted": joined(",", ROWS),
    "foreign header": written([("fichier", "texte"), *ROWS], delimiter=";"),
    "other names and order": written([(" Sentence", "ID", "Path "), *((text, 7, name) for name, text in ROWS)]),
    "title": "Audio, second take\nDescription,Name\nSpoken,Digits\n\n" + CLEAN,
    "separator line": "sep=;\n" + written([HEADER, *ROWS], delimiter=";"),
    "blank rows": CLEAN.replace("\n", "\n\n,\n  \n"),
    "trailing separators": written([HEADER, *((*row, "") for row in ROWS)]),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "backslashes": renamed(".\\wavs\\{}"),
    "windows paths": renamed("C:\\Users\\Zoé\\recordings\\{}"),
    "mac paths": renamed("/Users/zoe/set/wavs/{}"),
    "decomposed": CLEAN.replace("é", "e\u0301").replace("è", "e\u0300"),
    "other case": CLEAN.replace(".wav", ".WAV"),
    "json lines": "\n".join(map(json.dumps, RECORDS)),
    "json array": json.dumps(RECORDS, indent=1),
    "json mapping": json.dumps(dict(ROWS)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(folder, form):
    (folder / "metadata.csv").write_bytes(FORMS[form].encode())
    assert read(folder) == (ROWS, [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_encoding_gives_the_same_examples(folder, encoding):
    (folder / "my list.txt").write_bytes(CLEAN.encode(encoding))
    assert read(folder) == read(folder / "my list.txt") == (ROWS, [])


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "café"),
        ("cp1252", "“Größe” – ¿señor? naïve, it’s 5 €"),
        ("cp1250", "zażółć gęślą jaźń"),
        ("cp1250", "čtyři příliš žluťoučké koně"),
        ("cp1254", "çocuğu ışığı gördü"),
        ("cp1251", "сегодня хорошая погода, и мы пойдём гулять в парк около старого моста"),
        ("cp1253", "σήμερα ο καιρός είναι καλός και θα πάμε μια βόλτα στο πάρκο"),
        ("gbk", "广州市房地产中介协会分析"),
        ("cp932", "今日はとても良い天気ですね"),
        ("cp949", "오늘은 날씨가 정말 좋습니다"),
    ],
)
def test_windows_code_pages(folder, encoding, text):
    (folder / "metadata.csv").write_bytes(written([HEADER, ("a.wav", text)]).encode(encoding))
    assert read(folder)[0] == [("a.wav", text)]


SHORT_CAPTIONS = {
    "cp1250": "kočka|černý pes|řeka|dvě děti|míč|psů|růže|dzień dobry|się|koń|ręka|śnieg|kuća|erdő|fűz|apă|pădure",
    "cp1257": "knygą|gėlė|ąžuolas|māja|zēns|kaķis|ļoti|zaļš|viņš|šuo bėga",
    "cp1258": "con me\u0300o|xin cha\u0300o|đe\u0323p|ca\u0301",
    "cp1254": "ağaç|ışık|kuş",
}
WESTERN = "très|fenêtre|château|garçon|où|sœur|città|così|più|señor|não|lições|você|Noël|naïve|smørrebrød|blåbær|Größe"


def test_a_short_caption_is_never_read_as_another_code_pages(tmp_path):
    def outcome(text, page):
        (tmp_path / "a.txt").write_bytes(text.encode(page))
        try:
            return read_text(tmp_path / "a.txt", 100)
        except UnusableError:
            return None

    captions = [(text, page) for page, texts in SHORT_CAPTIONS.items() for text in texts.split("|")]
    assert [(text, outcome(text, page)) for text, page in captions if outcome(text, page) not in (text, None)] == []
    assert [text for text in WESTERN.split("|") if outcome(text, "cp1252") != text] == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"file_name,text\n", "no rows"),
        (b"file_name,label\na.wav,x\n", "no text column among file_name, label"),
        (b"file_name,text,Text\na.wav,x,y\n", "two columns named text"),
        (b"a.wav,one,george\nb.wav,two,george\n", "which column is the text"),
        (b"a.wav|one|george\nb.wav|two|george\n", "which column is the text"),
        (b"file,text\na.wav,one,x\nb.wav,two,x\nc.wav,six,x\n", "name every column"),
        ("file,text\na.wav,déjà\n".encode() + "b.wav,où\n".encode("cp1252"), "save it as UTF-8"),
        (b'{"wav": "a.wav", "said": "one"}', "no text column among wav, said"),
        (b"file,text\nmissing.wav,one\n", "missing.wav is in metadata.csv, but was not found"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(folder, content, cause):
    (folder / "metadata.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read(folder)


def test_an_unclosed_quote_swallows_no_row(folder):
    (folder / "metadata.csv").write_text('file,text\na.wav,"one\nb.wav,two"\nc.wav,"on two\nlines"\n')
    assert read(folder / "metadata.csv") == ([("a.wav", '"one'), ("b.wav", 'two"'), ("c.wav", "on two lines")], [])


def test_an_unquoted_separator_shifts_no_column(folder):
    (folder / "metadata.csv").write_text("file,text,speaker\na.wav,one, two,ann\nb.wav,three,bo\n")
    examples, [reason] = read(folder / "metadata.csv")
    assert examples == [("b.wav", "three")]
    assert "put quotes" in reason


def test_json_numbers_stay_as_written_and_a_broken_line_is_named(folder):
    lines = ['{"wav": "a.wav", "txt": 1.50}', '{"wav": "b.wav", "txt": null}', '{"wav": "c.wav", "tx']
    (folder / "data.list").write_text("\n".join(lines))
    listing = read_audio(str(folder / "data.list"), min_s=0.1, max_s=30)
    assert [clip.text for clip in listing.examples] == ["1.50"]
    assert [Path(skip.file).name for skip in listing.skipped] == ["b.wav", "data.list, line 3"]


def test_workbook(folder):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["Digits"], [], HEADER, ("a.wav", 7), *ROWS[1:], ("b.wav", datetime.date(2024, 3, 1))]:
        sheet.append(row)
    sheet["B4"].number_format = "000"
    book.save(folder / "clips.xlsx")
    examples, [reason] = read(folder)
    assert examples == ROWS
    assert "turned into a date" in reason


def test_kaldi_joins_by_key_and_runs_no_command(folder):
    (folder / "wav.scp").write_text(f"u1 wavs/a.wav\nu2 touch {folder}/ran |\nu3 wavs/e e.wav\nu4 wavs/b.wav\n")
    (folder / "text").write_text("u3\tthree words here\nu2 two\nu1 007\nu9 nine\n")
    (folder / "utt2spk").write_text("u1 ann\nu3 bo\n")
    listing = read_audio(str(folder / "wav.scp"), min_s=0.1, max_s=30)
    assert [(clip.text, clip.speaker) for clip in listing.examples] == [("007", "ann"), ("three words here", "bo")]
    assert [Path(skip.file).name for skip in listing.skipped] == ["u2", "b.wav", "u9"]
    assert not (folder / "ran").exists()


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.lists(st.text('ab ,;"\\\n'), min_size=2, max_size=3), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(rows, separator, quoting):
    assert split_cells(written(rows, delimiter=separator, quoting=quoting), separator)[:-1] == rows


def test_real_layouts(shared):
    digits, _ = read(shared / "data/fsdd/test")
    assert (len(digits), digits[0]) == (200, ("0_george_0.wav", "zero"))
    speech, _ = read(shared / "data/ljspeech")
    assert speech[6][1].endswith('or "forty-two line Bible" of about fourteen fifty-five,')
    wenet = read(shared / "data/wenet-samples")
    assert wenet == read(shared / "data/wenet-samples/wav.scp")
    assert wenet[0][0] == ("aishell-BAC009S0724W0121.wav", "广州市房地产中介协会分析")
