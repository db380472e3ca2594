import cProfile
import csv
import datetime
import io
import json
import os
import pstats
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbmem
from nbmem.data.audio import read_audio
from nbmem.data.delimited import split_cells
from nbmem.errors import InputError
from nbmem.models.reading import read_data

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


def notices(path):
    return " ".join(read_audio(str(path), min_s=0.1, max_s=30).notices)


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
    "nemo": "\n".join(
        json.dumps({"audio_filepath": name, "offset": 0, "duration": None, "text": text}) for name, text in ROWS
    ),
    "speakers' numbers last": written((name, text, 0) for name, text in ROWS),
    "stray nul": CLEAN.replace("twice", "twi\0ce"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "units and totals": "file,text,duration\n,,s\n" + written((*row, 0.5) for row in ROWS) + "Total,,2.5\n",
    "title above ids": "My recordings\n" + joined("|", [(name[:-4], text, text) for name, text in ROWS]),
    "json mapping": json.dumps(dict(ROWS)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(folder, form):
    (folder / "metadata.csv").write_bytes(FORMS[form].encode())
    assert read(folder) == (ROWS, [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_every_encoding_gives_the_same_examples(folder, encoding):
    (folder / "my list.txt").write_bytes(CLEAN.encode(encoding))
    assert read(folder) == read(folder / "my list.txt") == (ROWS, [])
    assert ("my list.txt (été): not UTF-8, so read as cp1252" in notices(folder)) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "“Größe” – ¿señor? naïve, it’s 5 €"),
        ("cp1250", "kočka"),
        ("cp1251", "сегодня хорошая погода"),
        ("gbk", "广州市房地产中介协会分析"),
        ("cp932", "今日はとても良い天気ですね"),
        ("utf-16-le", "plain"),
    ],
)
def test_the_encoding_setting_reads_what_is_not_unicode_and_nothing_else(folder, encoding, text):
    (folder / "wavs/a.txt").write_bytes(text.encode(encoding))
    (folder / "wavs/b.txt").write_bytes(text.encode())
    listing, _ = read_data(nbmem.Recipe("whisper-tiny", data=folder, encoding=encoding))
    assert [clip.text for clip in listing.examples] == [text, text]
    [notice] = listing.notices
    assert notice.startswith("a.txt") and f"read as {encoding}" in notice


def test_a_file_name_that_is_not_utf8_is_found_by_its_list(tmp_path, write_tone):
    name = os.fsdecode(b"caf\xe9.wav")
    write_tone("a.wav").rename(tmp_path / name)
    (tmp_path / "metadata.csv").write_bytes(b"file,text\ncaf\xe9.wav,one\n")
    assert read(tmp_path) == ([(name, "one")], [])


SAID = ["The kettle is on.", "Bring 2 warm coats.", "Nobody saw it."]
SPELLED = [text.replace("2", "two") for text in SAID]
WORDS = ["yes", "no", "stop"]


@pytest.mark.parametrize(
    ("columns", "texts", "said"),
    [
        ([SAID, SPELLED], SPELLED, "column 3 as text. Not used: column 2."),
        (
            [["他有2只猫", "你好", "再见"], ["他有两只猫", "你好", "再见"]],
            ["他有两只猫", "你好", "再见"],
            "column 3 as text",
        ),
        ([SAID, ["ðə kˈɛtəl ɪz ˈɒn", "bɹˈɪŋ tˈuː wˈɔːm kˈəʊts", "nˈəʊbɒdi sˈɔː ɪt"]], SAID, "Not used: column 3."),
        ([["la casa", "la mesa", "de día"], ["la kˈasa", "la mˈesa", "de ðˈia"]], ["la casa", "la mesa", "de día"], ""),
        ([SAID, ["speaker_with_a_long_name_1", "speaker_with_a_long_name_2", "speaker_3"]], SAID, "column 2 as text"),
        ([WORDS, ["0", "0", "1"]], WORDS, "Not used: column 3."),
        ([["Ann Lee"] * 3, SAID], SAID, "column 3 as text"),
        ([["ann", "bo", "cy"], ["EN"] * 3, SAID], SAID, "column 4 as text. Not used: column 2, column 3."),
        ([WORDS, ["alto", "tenor", "bass"]], None, ""),
        ([SAID, ["DH AH K EH T AH L", "B R IH NG T UW", "N OW B AA D IY"]], None, ""),
        ([SAID, ["Das Wasser kocht.", "Bring zwei Mäntel.", "Keiner sah es."]], None, ""),
    ],
)
@pytest.mark.parametrize("separator", "|\t")
def test_with_no_header_the_text_is_told_from_other_columns_or_refused(folder, separator, columns, texts, said):
    (folder / "filelist.txt").write_text(joined(separator, zip(["a.wav", "b.wav", "c.wav"], *columns, strict=True)))
    if texts:
        assert [text for _, text in read(folder)[0]] == texts
        assert said in notices(folder)
    else:
        with pytest.raises(InputError, match=r"filelist.txt does not say which column is the text"):
            read(folder)


def test_the_columns_that_were_used_and_those_that_were_not_are_named(folder):
    (folder / "metadata.csv").write_text("path,sentence,IPA,Locale,task,duration,,\na.wav,one,wʌn,pt-BR,translate,1,,x")
    [clip] = read_audio(str(folder), min_s=0.1, max_s=30).examples
    assert (clip.text, clip.language, clip.task) == ("one", "pt-BR", "translate")
    used = "path as file, sentence as text, Locale as language, task"
    assert notices(folder) == f"metadata.csv: columns used: {used}. Not used: IPA, duration."


def test_a_spreadsheets_padding_and_side_notes_are_no_text(folder):
    (folder / "a.csv").write_text("file,text,,\na.wav,one,,\nb.wav,two, three,\nc.wav,six,,redo\nété.wav,ten,redo,")
    examples, [reason] = read(folder / "a.csv")
    assert examples == [("a.wav", "one"), ("b.wav", "two, three"), ("c.wav", "six")]
    assert "too many cells" in reason


def test_librispeech(tmp_path, write_tone):
    for part, speaker in [("train-clean-100", 19), ("train-clean-100", 26), ("dev-clean", 84)]:
        ids = [f"{speaker}-198-000{index}" for index in range(2)]
        for name in ids:
            chapter = write_tone(f"{part}/{speaker}/198/{name}.flac").parent
        (chapter / f"{speaker}-198.trans.txt").write_text(f"{ids[0]} ITS NAME, I THINK\n{ids[1]} TEXT\n")
    (tmp_path / "SPEAKERS.TXT").write_text(";ID |SEX| SUBSET\n19   | F | train-clean-100\n26   | M | train-clean-100\n")
    listing = read_audio(str(tmp_path), min_s=0.1, max_s=30)
    expected = [(text, speaker) for speaker in ("19", "26") for text in ("ITS NAME, I THINK", "TEXT")]
    assert [(clip.text, clip.speaker) for clip in listing.examples] == expected
    assert not listing.skipped
    held_out, columns = listing.notices
    assert held_out.startswith("dev-clean: kept out of training")
    assert columns == "19-198.trans.txt and 1 more: columns used: column 1 as file, column 2 as text."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("txt.done.data", '( a "One." )\n( b "Two." )\n'),
        ("manifest.json", '{"audio_filepath": "a.wav", "answer": "one"}'),
        ("notes.txt", "one (a.wav)\ntwo (b.wav)\n"),
        ("train.parquet", "PAR1"),
    ],
)
def test_a_list_that_cannot_be_read_is_named_with_the_cure(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(InputError, match=rf"{name} .*(header|save it as)"):
        read(folder)


@pytest.mark.parametrize("separator", ",;\t|")
def test_quotes_swallow_no_rows_that_are_named_by_id(folder, separator):
    rows = [("a", '"Go away'), ("b", "plain words"), ("c", 'he said."')]
    (folder / "metadata.csv").write_text(joined(separator, [("id", "text"), *rows]))
    assert read(folder)[0] == [(f"{name}.wav", text) for name, text in rows]


@pytest.mark.parametrize(
    "content",
    [
        'a.wav\t"He said ""hi"", twice"\nb.wav\tA 5" nail\n',
        'a.wav|He said ""hi"", twice\nb.wav|A 5" nail\n',
        '"a.wav|He said ""hi"", twice"\n"b.wav|A 5"" nail"\n',
        'a.wav,"He said \\"hi\\", twice"\nb.wav,"A 5\\" nail"\n',
        'a.wav, "He said ""hi"", twice" \nb.wav, A 5" nail\n',
        'file,text,note\na.wav,"He said ""hi"", twice",2" deep\nb.wav,A 5" nail,\n',
    ],
)
def test_no_quote_stays_doubled(folder, content):
    (folder / "metadata.csv").write_text(content)
    assert read(folder)[0] == [("a.wav", 'He said "hi", twice'), ("b.wav", 'A 5" nail')]


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#NAME?", "#¿NOMBRE?", "#WERT!", "#ЗНАЧ!", "Err:509", "########"])
def test_a_spreadsheets_error_is_no_text(folder, error):
    (folder / "metadata.csv").write_text(f"file,text\na.wav,{error}\nb.wav,#1 FAN!\n")
    examples, [reason] = read(folder / "metadata.csv")
    assert examples == [("b.wav", "#1 FAN!")]
    assert "spreadsheet" in reason


def test_four_times_the_empty_columns_are_four_times_the_work(folder):
    def work(count):
        (folder / "a.csv").write_text("file,text" + "," * count + "\n" + ("a.wav,one" + "," * count + "\n") * 5)
        with cProfile.Profile() as profile:
            assert read(folder / "a.csv") == ([("a.wav", "one")] * 5, [])
        return pstats.Stats(profile).total_calls

    assert work(2000) < 4.5 * work(500)


@pytest.mark.parametrize(
    ("name", "start", "run", "end"),
    [
        ("a.txt", "one", " ", "two"),
        ("a.txt", "one", "\r", " two"),
        ("a.srt", "00:01,000 --> 00:02,000\n1", "-", "\n"),
        ("a.srt", "00:01,000 --> 00:02,000\none", "<b ", ""),
        ("a.csv", 'file,text\na.wav,"one', " ", 'two" \n'),
        ("a.jsonl", '{"file": "a.wav", "text": "one"}', "\n ", '\n{"file"'),
    ],
)
def test_a_million_of_one_character_is_read(tmp_path, write_tone, name, start, run, end):
    """A pattern that tried such a run from each of its characters would take hours."""
    write_tone("a.wav", 2)
    (tmp_path / name).write_text(start + run * 10**6 + end)
    assert len(read(tmp_path)[0]) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"file_name,text\n", "no rows"),
        (b"file_name,label\na.wav,x\n", "which column is the text: it has file_name, label"),
        (b"file_name,text,Text\na.wav,x,y\n", "two columns named text"),
        (b"a.wav,one,george\nb.wav,two,george\n", "which column is the text"),
        (b"a.wav|one|george\nb.wav|two|george\n", "which column is the text"),
        (b"file,text\na.wav,one,x\nb.wav,two,x\nc.wav,six,x\n", "name every column"),
        ("file,text\na.wav,déjà\n".encode() + "b.wav,où\n".encode("cp1252"), "save it as UTF-8"),
        ("file,text\na.wav,one\n".encode("utf-16-le"), "set `encoding`"),
        (b"audio_file|text\na.wav|one|ann\nb.wav|two\nc.wav|six|bo\n", "name every column"),
        (b'{"wav": "a.wav", "said": "one"}', "which column is the text: it has wav, said"),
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
    assert split_cells(written(rows, delimiter=separator, quoting=quoting).split("\n"), separator)[:-1] == rows


def test_real_layouts(shared):
    digits, _ = read(shared / "data/fsdd/test")
    assert (len(digits), digits[0]) == (200, ("0_george_0.wav", "zero"))
    speech, _ = read(shared / "data/ljspeech")
    assert speech[6][1].endswith('or "forty-two line Bible" of about fourteen fifty-five,')
    wenet = read(shared / "data/wenet-samples")
    assert wenet == read(shared / "data/wenet-samples/wav.scp")
    assert wenet[0][0] == ("aishell-BAC009S0724W0121.wav", "广州市房地产中介协会分析")
