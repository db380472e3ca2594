"""Finds which media files a user's path holds, and where the text of each is written: in a list, or beside it.

A "list" is a table of media files, such as metadata.csv. It applies to its own folder and to all folders below it, and
a media file there that it does not name is reported as skipped. A file that is simply not training data, such as one
of the test split, only gets a notice.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from nbmem.data import list_columns, suffixes
from nbmem.data.decoding import TextFile
from nbmem.data.examples import UnusableError
from nbmem.data.files import HELD_OUT, fold, walk
from nbmem.data.finder import Finder
from nbmem.data.layouts import Layout, NoLayoutError, find_layout, stated_roles
from nbmem.data.lists import open_list, read_list
from nbmem.data.media_layouts import spell
from nbmem.data.rows import LEFT_OUT, Row
from nbmem.data.sidecars import Sidecars
from nbmem.data.source import Reading
from nbmem.data.split_columns import Split, find_split_filter, split_named
from nbmem.errors import InputError

# A file with one of these endings was surely meant as a table, so a fault in it is worth telling.
_TABLES = (".csv", ".tsv", ".psv", ".xlsx", ".parquet", ".jsonl", ".ndjson", ".list", ".scp", *suffixes.UNREAD_TABLES)
_LISTS = (*_TABLES, ".json", ".txt", ".data", ".trn", ".stm")
_DEFAULT_LISTS = (r"metadata\.(csv|tsv|xlsx|jsonl)", r"data\.list", r"wav\.scp", r"train\.(csv|tsv|jsonl)")
_MEANINGFUL_ROLES = {"start", "times", "good", "bad", "control", "mask"}
_RELEASED_TRAINING = re.compile(r"train(-(clean|other)-\d+)?", re.IGNORECASE)  # The names that nbmem 0.1 knew.


@dataclass(frozen=True)
class Wanted:
    """What a reader looks for."""

    suffixes: tuple[str, ...]
    layouts: Sequence[Layout]

    def uses(self, role: str) -> bool:
        """Return whether the reader has a use for a column with this role, such as "text" or "start"."""
        return any(role in layout.names for layout in self.layouts)


def find_rows(found: Path, reading: Reading, wanted: Wanted) -> list[Row]:
    """Return a row for each wanted file, or for each timed piece of it. Those with a problem are among them."""
    sidecars = Sidecars(reading, is_timed=wanted.uses("start"))
    if found.is_dir():
        rows = list(_FolderSearch(reading, wanted, sidecars).rows(found))
    elif found.suffix.lower() in wanted.suffixes:
        rows = [Row(str(found))]
    elif found.suffix.lower() in (*suffixes.MEDIA, *suffixes.SUBTITLES):
        raise UnusableError(found, "is not what this model learns from: give the folder, or a list")
    else:
        rows = _listed_rows(found, Finder(found.parent, wanted.suffixes, reading), reading, wanted)
    if not wanted.uses("text"):
        return rows
    with_texts = []
    for row in rows:
        if row.text or row.problem or row.span_s or row.pieces:
            with_texts.append(row)
        else:
            with_texts += sidecars.read(row)
    return with_texts


class _FolderSearch:
    """Goes through a folder and those below it, and chooses the list of each."""

    def __init__(self, reading: Reading, wanted: Wanted, sidecars: Sidecars) -> None:
        self._reading = reading
        self._wanted = wanted
        self._sidecars = sidecars
        self._lists: dict[Path, Path] = {}  # The list that governs each folder.
        self._listed: set[str] = set()  # The files that those lists name.
        self._stems_elsewhere: dict[Path, set[str]] = {}  # By list: what the other tables beside it name.

    def rows(self, root: Path) -> Iterator[Row]:
        tree = walk(root, self._reading)
        other_splits = self._folders_of_other_splits(root, tree)
        left_out: set[Path] = set()
        for folder in tree:
            if folder.parent in left_out or folder in other_splits:
                left_out.add(folder)
        for folder, names in tree.items():
            is_under_list = folder.parent in self._lists
            # By the first rules, a list above a folder outranked the folder's name.
            if folder in left_out and not (is_under_list and self._reading.is_legacy):
                if folder.parent not in left_out:
                    self._note_left_out(folder)
                continue
            files = [str(folder / name) for name in names if name.lower().endswith(self._wanted.suffixes)]
            if is_under_list:
                self._lists[folder] = self._lists[folder.parent]
            else:
                yield from self._outside(left_out, self._rows_of_list(folder, names, files))
            yield from self._unlisted_rows(folder, files)

    def _outside(self, left_out: set[Path], rows: list[Row]) -> list[Row]:
        """Return a list's rows without those whose files are in a folder of another split."""
        if self._reading.is_legacy or not left_out:
            return rows
        return [row for row in rows if Path(row.file).parent not in left_out]

    def _folders_of_other_splits(self, root: Path, folders: Collection[Path]) -> set[Path]:
        """Return the folders that their names assign to another split than the one that is being read.

        Only names beside a folder for training count. Validation takes the validation folders, or else those for tests.
        """
        training = {folder for folder in folders if folder != root and self._is_for_training(folder)}
        parents = {folder.parent for folder in training}
        held_out = {folder for folder in folders if folder.parent in parents and self._is_held_out(folder)}
        if not held_out or not self._reading.is_for_validation or self._reading.is_legacy:
            return held_out
        validation = {folder for folder in held_out if split_named(folder.name) is Split.VALIDATION}
        return (training | held_out) - (validation or held_out)

    def _note_left_out(self, folder: Path) -> None:
        if self._reading.is_for_validation:
            self._reading.note(folder, "kept out of validation by its name.")
        else:
            self._reading.note(folder, "kept out of training by its name. It can be given as `validation_data`.")

    def _is_for_training(self, folder: Path) -> bool:
        if self._reading.is_legacy:
            return bool(_RELEASED_TRAINING.fullmatch(folder.name))
        return split_named(folder.name) is Split.TRAINING

    def _is_held_out(self, folder: Path) -> bool:
        if self._reading.is_legacy:
            return bool(HELD_OUT.fullmatch(folder.name))
        return split_named(folder.name) in (Split.VALIDATION, Split.TEST)

    def _rows_of_list(self, folder: Path, names: list[str], files: list[str]) -> list[Row]:
        finder = Finder(folder, self._wanted.suffixes, self._reading)
        if self._wanted.uses("text"):
            chosen, rows = self._choose_list(folder, names, files, finder)
        else:
            chosen, rows = self._list_of_times(folder, names, finder)
        if chosen:
            self._lists[folder] = chosen
        elif not self._reading.is_legacy:
            self._listed.update(self._held_out_files(folder, names, finder))
        for row in rows:
            self._listed.update((row.file, row.mask, *row.controls))
            for name in row.other_files:
                with suppress(UnusableError):
                    self._listed.add(finder.find(name)[0])
        return rows

    def _held_out_files(self, folder: Path, names: list[str], finder: Finder) -> Iterator[str]:
        """Yield the files that a table holds out, in a folder that follows no list.

        A table does so by a column of splits, or by its name, as test.csv beside train.csv does.
        """
        splits = {folder / name: split_named(Path(name).stem) for name in names}
        has_training = any(split is Split.TRAINING and file.name.endswith(_LISTS) for file, split in splits.items())
        for file, split in splits.items():
            is_held_out = has_training and split in (Split.VALIDATION, Split.TEST) and file.name.endswith(_LISTS)
            is_held_out = is_held_out and not self._reading.is_for_validation
            if not is_held_out and not file.name.lower().endswith(_TABLES):
                continue
            with suppress(UnusableError):
                table = open_list(file, Reading(self._reading.encoding), finder.has)
                file_column = list_columns.find_file_column(list(table.columns.values()), finder.has)
                if file_column is None:
                    continue
                stated = stated_roles(table, self._wanted.layouts, self._reading)
                by_split = find_split_filter(table, self._reading, taken=stated)
                if is_held_out:
                    self._reading.note(file, "its files are kept out of training, by its name.")
                for record in table.records():
                    name = str(record.cells.get(file_column, "")).strip()
                    if (is_held_out or by_split.leaves_out(record)) and finder.has(name):
                        yield finder.find(name)[0]

    def _unlisted_rows(self, folder: Path, files: list[str]) -> Iterator[Row]:
        governing = self._lists.get(folder)
        for file in files:
            if file in self._listed:
                continue
            if governing is None or not self._wanted.uses("text"):
                yield Row(file)
            elif fold(Path(file).stem) in self._named_elsewhere(governing):
                self._reading.note(file, f"left out, as it is in another list than {governing.name}.")
            else:
                yield Row(file, problem=f"is not in {governing.name}")

    def _named_elsewhere(self, chosen: Path) -> set[str]:
        """Return the stems of the files in the tables beside a list, such as Common Voice's dev.tsv and test.tsv."""
        if chosen not in self._stems_elsewhere:
            stems: set[str] = set()
            for file in chosen.parent.iterdir():
                if file != chosen and file.name.lower().endswith(_TABLES):
                    with suppress(UnusableError):
                        for line in TextFile(file, Reading(self._reading.encoding)).lines():
                            stems.update(fold(_stem(cell.strip())) for cell in re.split(r'[,;\t|"]', line))
            self._stems_elsewhere[chosen] = stems
        return self._stems_elsewhere[chosen]

    def _choose_list(
        self, folder: Path, names: list[str], files: list[str], finder: Finder
    ) -> tuple[Path | None, list[Row]]:
        """Return the folder's list and its rows or, if it has none, why the files that looked like one are not."""
        for pattern in _DEFAULT_LISTS:
            found = [name for name in names if re.fullmatch(pattern, name.lower())]
            if len(found) > 1:
                raise UnusableError(folder, f"has both {found[0]} and {found[1]}: give the path of the one to use")
            if found:
                return folder / found[0], _listed_rows(folder / found[0], finder, self._reading, self._wanted)
        if files and all(self._sidecars.has_text(file) for file in files):
            return None, []
        return self._choose_other_list(folder, names, finder)

    def _choose_other_list(self, folder: Path, names: list[str], finder: Finder) -> tuple[Path | None, list[Row]]:
        """Try each file that may be a list, whatever its name."""
        media_stems = {fold(name).partition(".")[0] for name in names if name.lower().endswith(suffixes.MEDIA)}
        working: dict[str, list[Row]] = {}
        failures: list[InputError] = []
        for name in sorted(names, key=lambda name: name.lower().endswith(".parquet")):
            is_table = name.lower().endswith(_TABLES)
            is_sidecar = not is_table and fold(name).partition(".")[0] in media_stems
            is_export = bool(working) and name.lower().endswith(".parquet")  # Of a list that has been read.
            if is_sidecar or is_export or not name.lower().endswith(_LISTS):
                continue
            # A stray caption such as "cat, asleep" beside cat.jpg reads as a list of one row.
            fewest_rows = 2 if len(media_stems) > 1 and not is_table else 1
            try:
                working[name] = self._rows_with_texts(folder / name, finder, fewest_rows)
            except InputError as error:
                self._reading.forget(folder / name)
                is_unreadable_table = is_table and isinstance(error, UnusableError)
                if not is_unreadable_table and not _mentions_files(folder / name, finder):
                    continue
                if not isinstance(error, UnusableError | NoLayoutError):
                    raise  # It is a list, and its texts are known. Only its other columns are in doubt.
                failures.append(error)
        if len(working) > 1:
            raise UnusableError(folder, f"has several lists ({', '.join(list(working)[:3])}): give the path of one")
        if working:
            [(name, rows)] = working.items()
            return folder / name, rows
        return None, self._rows_of_failures(failures, folder)

    def _rows_of_failures(self, failures: list[InputError], folder: Path) -> list[Row]:
        """Return a row with a `problem` for each unreadable list.

        A list whose columns are unclear raises its error instead, if the files have no other source of texts.
        """
        rows = []
        for error in failures:
            if isinstance(error, UnusableError):
                rows.append(Row(error.skipped.file, problem=error.skipped.reason))
            elif not self._reading.is_legacy and not self._has_other_texts(folder):
                raise error
        return rows

    def _has_other_texts(self, folder: Path) -> bool:
        """Return whether any file in or below a folder has a sidecar, or is a list with a default name."""
        for subfolder, names in walk(folder, self._reading).items():
            for name in names:
                if name.lower().endswith(self._wanted.suffixes) and self._sidecars.has_text(str(subfolder / name)):
                    return True
                if any(re.fullmatch(pattern, name.lower()) for pattern in _DEFAULT_LISTS):
                    return True
        return False

    def _rows_with_texts(self, file: Path, finder: Finder, fewest_rows: int) -> list[Row]:
        rows = _listed_rows(file, finder, self._reading, self._wanted)
        if sum(1 for row in rows if (row.text or row.pieces) and row.problem in ("", LEFT_OUT)) < fewest_rows:
            first_fault = next((f" ({row.file} {row.problem})" for row in rows if row.problem), "")
            cure = "list each file and its text under the header file_name,text"
            raise UnusableError(file, f"gives a text for no file in its folder{first_fault}: {cure}")
        return rows

    def _list_of_times(self, folder: Path, names: list[str], finder: Finder) -> tuple[Path | None, list[Row]]:
        """For a model that takes no texts, return the list that still matters, as one with times does, and its rows."""
        tables = [folder / name for name in names if name.lower().endswith(_TABLES)]
        meaningful = [file for file in tables if not self._reading.is_legacy and self._says_more(file, finder)]
        if len(meaningful) > 1:
            raise UnusableError(folder, f"has several lists ({meaningful[0].name}, {meaningful[1].name}): give one")
        for file in tables:
            if file not in meaningful:
                self._reading.forget(file)
                self._reading.note(file, "not followed, as this model needs no texts. To follow it, give its path.")
        if not meaningful:
            return None, []
        return meaningful[0], _listed_rows(meaningful[0], finder, self._reading, self._wanted)

    def _says_more(self, file: Path, finder: Finder) -> bool:
        """Return whether a table has more than names and texts, is refused, or has columns that the user gave roles."""
        try:
            table = open_list(file, self._reading, finder.has)
        except UnusableError:
            return False
        stated = stated_roles(table, self._wanted.layouts, self._reading)
        match = find_layout(table, self._wanted.layouts, stated, spell)
        if match is None:
            return bool(stated)
        return bool(stated or match.layout.refusal or _MEANINGFUL_ROLES & set(match.roles.values()))


def _stem(name: str) -> str:
    path = PureWindowsPath(name)
    return path.stem if suffixes.is_media_name(name) else path.name


def _mentions_files(file: Path, finder: Finder) -> bool:
    """Return whether a file was meant as a list, and is not a README or the caption of a file that is gone."""
    if file.suffix.lower() in (".xlsx", ".parquet"):  # Their text is compressed, so their ending must do.
        return True
    try:
        with file.open(encoding="utf-8", errors="ignore") as stream:
            lines = stream.read(4096).replace("\0", "").splitlines()
    except OSError:
        return False
    if lines and any(suffix in lines[0] for suffix in finder.suffixes):
        return True
    naming = [line for line in lines if any(finder.has(word) for word in re.findall(r"[\w./\\-]+", line))]
    return len(naming) > 1 or (len(naming) == 1 and file.name.lower().endswith(_TABLES))


@dataclass(frozen=True, slots=True)
class _Claim:
    """A row whose name was resolved to a file. Several rows may claim the same file."""

    row: Row
    name: str  # As the list wrote it.
    ignored: int  # How many leading folders of that name had to be dropped to find the file.


def _listed_rows(file: Path, finder: Finder, reading: Reading, wanted: Wanted) -> list[Row]:
    """Return a list's rows, each with the path of its file."""
    rows = read_list(file, reading, wanted.layouts, finder.has)
    claims: dict[str, list[_Claim]] = defaultdict(list)
    for row in rows:
        name = row.file
        if not name:
            row.file = str(file)
            row.problem = f"has a row that names no file ({row.text[:40]!r})"
            continue
        try:
            row.file, ignored = finder.find(name)
        except UnusableError as error:
            row.problem = row.problem or f"is in {file.name}, but {error.skipped.reason}"
        else:
            claims[row.file].append(_Claim(row, name, ignored))
            _find_companions(row, finder)
    # If b/1.wav is missing, its text must not go to a/1.wav. So only the row that matches best keeps a file.
    for rivals in claims.values():
        fewest = min(claim.ignored for claim in rivals)
        is_tied = len({claim.name for claim in rivals if claim.ignored == fewest}) > 1
        for claim in rivals:
            if claim.ignored > fewest or (claim.ignored and is_tied):
                claim.row.file = claim.name
                claim.row.problem = f"is in {file.name}, but was not found"
    return rows


def _find_companions(row: Row, finder: Finder) -> None:
    """Replace the names of a row's control pictures and of its mask by their paths."""
    try:
        row.controls = tuple(finder.find(name)[0] for name in row.controls)
        row.mask = row.mask and finder.find(row.mask)[0]
    except UnusableError as error:
        row.problem = row.problem or f"goes with {error.skipped.file}, which {error.skipped.reason}"
