"""Gives each column of a data table a role, by matching against a list of known layouts.

A column gets its role, such as `file`, `text` or `answer`, from the setting `columns` or else by its name. It never
gets it by its position. The first layout whose required roles are all filled is chosen.

No column that could change the meaning is dropped. A leftover column that looks like content raises an error that asks
for its role. Ids, dates, constants and the names that a layout lists as metadata are ignored.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nbmem.data.delimited import Clues, IsFile
from nbmem.data.source import Reading
from nbmem.data.split_columns import SplitFilter, find_split_filter, is_split_column
from nbmem.data.tables import Column, Record, Table
from nbmem.errors import InputError, suggest

IGNORE = "ignore"
EVERY_OTHER = "*"  # `*=ignore` in the setting `columns` ignores each column that has no role.
SHOWN_COLUMNS = 12
MOST_CHOICES = 6
LONGEST_HEADER = 100  # In characters. A longer cell is not even compared with the known names.
_FLAG_MEANINGS = {"good": "marks the rows to train on", "bad": "marks the rows to leave out"}
# The last word of a name that only says where a row came from, as in `sample_id` or `sourceUrl`.
_BOOKKEEPING_WORD = re.compile(
    "ids?|uid|uuid|guid|idx|index|key|no|nr|hash|md5|sha1|sha256|checksum|url|uri|link|date|datetime|timestamp"
    "|created|updated|modified|split|subset|version|licen[cs]e"
)
# Whole names of that kind, such as `createdAt` or `Unnamed: 0`. The empty alternative matches a blank header.
_BOOKKEEPING_NAMES = re.compile(r"|unnamed\d+|indexlevel\d+|(created|updated|modified|recorded)(at|on|by)|row|number")
# A name such as `label_id` or `answer_index`, once normalised. Its numbers may say which class or choice is right.
_NUMBERED_ANSWER = re.compile("(?:correct|gold)?(label|class|answer|choice|option|correct|gold)(?:id|idx|index|no|nr)")
_ID_OR_DATE = re.compile(
    r"[0-9a-fA-F-]{16,}"  # A hash or a UUID.
    r"|https?://\S+"
    r"|(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})([T ][\d:.]+ ?(Z|[AP]M|[-+][\d:]+)?)?"
    r"|#VALUE!"  # What `sheets.read_sheet` gives for a workbook's date cell.
)


@dataclass(frozen=True)
class Layout:
    """One known way to lay out a table. Accepted column names are separated by spaces, the preferred one first."""

    title: str  # What such a table holds, as in "preference pairs".
    required: Mapping[str, str]  # For each role, the names that its column may have.
    optional: Mapping[str, str] = field(default_factory=dict)
    several: tuple[str, ...] = ()  # The roles that any number of columns may have.
    metadata: str = ""  # The names of columns that never change the meaning.
    refusal: str = ""  # Set for a layout that is recognised only to be refused: why, and what to do.
    dispensable: str = ""  # For such a layout, the role without whose column the rest can be trained.
    is_rare: bool = False  # A question about unknown columns then offers its roles only if no other layout has them.
    # For a role whose name alone may mislead: whether a column holds what the role needs.
    checks: Mapping[str, Callable[[Column], bool]] = field(default_factory=dict)

    @functools.cached_property
    def names(self) -> dict[str, list[str]]:
        """Return the names of each role, in the form in which they are compared."""
        return {role: _plain_names(names) for role, names in {**self.required, **self.optional}.items()}

    def accepts(self, role: str, column: Column) -> bool:
        """Return whether what a column holds allows it to have a role."""
        return role not in self.checks or self.checks[role](column)


@dataclass(frozen=True)
class Match:
    """A table's layout, and the role of each column that has one."""

    layout: Layout
    roles: dict[str, str]  # By the column's name.
    splits: SplitFilter = field(default_factory=SplitFilter)  # Tells the rows that are held out from those to read.

    def column(self, role: str) -> str | None:
        """Return the name of the column that has a role."""
        return next((name for name, own_role in self.roles.items() if own_role == role), None)

    def cells(self, record: Record) -> dict[str, Any]:
        """Return a row's cells by their role, with None for one that the row lacks.

        For a role that several columns may have, the value is a dict of their cells by their names.
        """
        cells: dict[str, Any] = {}
        for name, role in self.roles.items():
            if role in self.layout.several:
                cells.setdefault(role, {})[name] = record.cells.get(name)
            else:
                cells[role] = record.cells.get(name)
        return cells


class NoLayoutError(InputError):
    """No layout has all of its required roles filled."""


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Return a name normalised for comparison: in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def _plain_names(names: str) -> list[str]:
    return [plain(name) for name in names.split()]


def clues_for(
    layouts: Sequence[Layout],
    named: Iterable[str] = (),
    is_file: IsFile | None = None,
    spell: Callable[[str], str] = plain,
) -> Clues:
    """Return the clues by which `read_table` finds the header: the layouts' names, and those that the user `named`.

    `is_file` is for a list of media files, and tells whether a cell names one. `spell` is as in `match_layout`.
    """
    known = {name for layout in layouts for names in layout.names.values() for name in names}
    known |= {plain(name) for name in named if plain(name)}

    def is_known_header(cell: str) -> bool:
        return len(cell) < LONGEST_HEADER and (plain(cell) in known or spell(cell) in known)

    return Clues(is_known_header, is_file)


def match_layout(
    table: Table,
    layouts: Sequence[Layout],
    reading: Reading,
    *,
    given: Mapping[str, str] | None = None,
    spell: Callable[[str], str] = plain,
    is_harmless: Callable[[Column], bool] | None = None,
    is_telling: Callable[[Column], bool] | None = None,
) -> Match:
    """Return the table's layout and roles, or raise an InputError that says which `columns` to set.

    `reading` has the user's settings for this read, and collects the note on which columns were used.
    `given` has further roles by column: from an option such as `prompt_column`, or inferred from the cells.
    `spell` is a second, looser normalisation of names than `plain`. It may take `audio.start` for `start`.
    `is_harmless` returns True for a leftover column that can be ignored, although it looks like content.
    `is_telling` returns True for one that must be asked about, although it looks like an id, a constant or metadata.
    """
    stated = {**(given or {}), **stated_roles(table, layouts, reading)}
    # A legacy run is one that nbmem 0.1 began. That asked and refused nothing, and the run must resume as it began.
    ignores_others = EVERY_OTHER in reading.columns or reading.is_legacy
    match = find_layout(table, layouts, stated, spell, skips_refusals=reading.is_legacy)
    if match is None:
        raise _no_layout_error(table, layouts, reading, stated, spell)
    if match.layout.refusal:
        raise refusal_error(table, match, reading)
    _check_one_column_per_role(table, match)
    _check_names_differ(table, match, stated)
    metadata = set(_plain_names(match.layout.metadata))

    def is_question(column: Column) -> bool:
        if is_telling and is_telling(column):
            return True
        if {spell(column.name), plain(column.name)} & metadata or not is_content(column, table):
            return False
        return not (is_harmless and is_harmless(column))

    if not ignores_others:
        unknown = [column for column in _columns_without_role(table, match.roles, stated) if is_question(column)]
        if unknown:
            raise _unknown_columns_error(table, match, reading, unknown)
    match = replace(match, splits=find_split_filter(table, reading, taken=stated.keys() | match.roles.keys()))
    _note_columns(table, match, reading)
    return match


def stated_roles(table: Table, layouts: Sequence[Layout], reading: Reading) -> dict[str, str]:
    """Return the roles that the setting `columns` gives to this table's columns, by the table's own spelling."""
    roles = [*dict.fromkeys(role for layout in layouts if not layout.refusal for role in layout.names), IGNORE]
    several = {IGNORE, *(role for layout in layouts for role in layout.several)}
    stated: dict[str, str] = {}
    for name, written_role in reading.columns.items():
        role = written_role.lower()
        if role not in roles or (name == EVERY_OTHER and role != IGNORE):
            advice = suggest(role, [IGNORE] if name == EVERY_OTHER else roles)
            message = f"`columns` gives {name} the role {role}, which this model has no use for. {advice}"
            raise InputError(message, setting="columns")
        own_name = find_column(table, name)
        if own_name is None:
            continue
        if role not in several and role in stated.values():
            raise InputError(
                f"`columns` gives two columns of {table.file} the role {role}. Keep one.", setting="columns"
            )
        stated[own_name] = role
        reading.named_columns.add(name)
    return stated


def is_ignored(name: str, reading: Reading) -> bool:
    """Return whether the setting `columns` sets aside a folder or a set of files, which go by name as columns do."""
    for named, role in reading.columns.items():
        if role.lower() == IGNORE and (named == EVERY_OTHER or plain(named) == plain(name)):
            reading.named_columns.add(named)
            return True
    return False


def find_column(table: Table, name: str) -> str | None:
    """Return the table's own spelling of a column that a user has named, if it has that column."""
    if name in table.columns:
        return name
    return next((own for own in table.columns if plain(name) and plain(own) == plain(name)), None)


def find_layout(
    table: Table,
    layouts: Sequence[Layout],
    stated: Mapping[str, str],
    spell: Callable[[str], str] = plain,
    *,
    skips_refusals: bool = False,
) -> Match | None:
    """Return the first layout that has all its required columns, and a use for each stated role."""
    for layout in layouts:
        if layout.refusal and skips_refusals:
            continue
        roles = assign_roles(table, layout, stated, spell)
        filled = set(roles.values())
        uses_stated = (set(stated.values()) - {IGNORE}) <= filled
        if filled >= layout.required.keys() and (uses_stated or layout.refusal):
            return Match(layout, roles)
    return None


def assign_roles(
    table: Table, layout: Layout, stated: Mapping[str, str], spell: Callable[[str], str] = plain
) -> dict[str, str]:
    """Return the role that a layout gives to each column for which it has one."""
    roles = {name: role for name, role in stated.items() if role in layout.names}
    for role, known_names in layout.names.items():
        if role in roles.values() and role not in layout.several:
            continue
        free = [name for name in table.columns if name not in stated and name not in roles]
        # Prefer exact matches to those by `spell`. Within each, follow the layout's order of names.
        named = [name for known in known_names for name in free if plain(name) == known]
        named += [name for known in known_names for name in free if spell(name) == known]
        fitting = [name for name in named if layout.accepts(role, table.columns[name])]
        roles |= dict.fromkeys(fitting if role in layout.several else fitting[:1], role)
    return roles


def is_content(column: Column, table: Table) -> bool:
    """Return whether a column may say something about each row, unlike an id, a date or a constant."""
    is_constant = table.row_count > 1 and column.filled == table.row_count and not column.varies
    if not column.values or is_constant or holds_bookkeeping(column, table) or is_split_column(column):
        return False
    texts = [str(value).strip() for value in column.values]
    if all(_ID_OR_DATE.fullmatch(text) for text in texts):
        return False
    is_numbering = len(texts) > 2 and texts[0] in ("0", "1") and all(text.isdecimal() for text in texts)
    return not (is_numbering and all(int(text) == int(texts[0]) + at for at, text in enumerate(texts)))


def holds_bookkeeping(column: Column, table: Table) -> bool:
    """Return whether a column is named as an id, a date or the like, and its values do not belie that name."""
    if not is_bookkeeping(column.name):
        return False
    texts = [str(value).strip() for value in column.values]
    words = name_words(column.name)
    if words[-1:] == ["version"]:  # A `corrected_version` holds texts, and a release's number has a digit.
        return not any(" " in text and not re.search(r"\d", text) for text in texts)
    numbered = _NUMBERED_ANSWER.fullmatch(plain(column.name))
    if numbered and all(re.fullmatch(r"\d{1,2}|[A-Za-z]", text) for text in texts):
        # Beside an `answer`, an `answer_index` only repeats it. Alone, it is the answer.
        return any(numbered[1] in plain(name) for name in table.columns if not is_bookkeeping(name))
    return True


def is_bookkeeping(name: str) -> bool:
    """Return whether a column's name is that of an id, a date or the like."""
    words = name_words(name)
    if words[-1:] == ["key"]:
        return len(words) == 1  # An `answer_key` is content.
    if words[-1:] == ["no"]:
        return "yes" not in words  # So is a `yes_no`.
    if words and _BOOKKEEPING_WORD.fullmatch(words[-1]):
        return True
    return bool(_BOOKKEEPING_NAMES.fullmatch(plain(name)))


def name_words(name: str) -> list[str]:
    """Return the words of a name in snake case or camel case, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])", name)]


def _columns_without_role(table: Table, roles: Mapping[str, str], stated: Mapping[str, str]) -> list[Column]:
    return [column for name, column in table.columns.items() if name not in stated and name not in roles]


def _check_one_column_per_role(table: Table, match: Match) -> None:
    """Raise if the setting `columns` gives a role to one column, and another option gives it to a second."""
    for name, role in match.roles.items():
        first = match.column(role)
        if first != name and role not in match.layout.several:
            raise InputError(
                f"`columns` and another option give two columns of {table.file} the role {role}: {first} and {name}. "
                "Keep one.",
                setting="columns",
            )


def _check_names_differ(table: Table, match: Match, stated: Mapping[str, str]) -> None:
    """Raise if a role went by a name that two columns have, such as `text` and `Text`."""
    left_over = {plain(column.name) for column in _columns_without_role(table, match.roles, stated)}
    for name in match.roles:
        if name not in stated and plain(name) in left_over:
            raise InputError(f"{table.file} has two columns named {name}: rename one.")


def refusal_error(table: Table, match: Match, reading: Reading) -> InputError:
    """Return the error for a table in a layout that cannot be trained."""
    names = name_a_few([name for name in table.columns if name in match.roles])
    message = f"{table.file} holds {match.layout.title} ({names}). {match.layout.refusal}"
    dispensable = match.column(match.layout.dispensable)
    if dispensable is None:
        return InputError(message)
    ignoring = with_roles(reading, {dispensable: IGNORE})
    choices = {ignoring: f"train without {dispensable}"}
    return InputError(f"{message} To do that, set `columns={ignoring}`.", setting="columns", choices=choices)


def with_roles(reading: Reading, roles: Mapping[str, str]) -> str:
    """Return the value of the setting `columns` that adds these roles to those that it has."""
    # An equals sign would end the name. `find_column` ignores punctuation, so a space finds the same column.
    return ",".join(f"{name.replace('=', ' ')}={role}" for name, role in {**reading.columns, **roles}.items())


def _no_layout_error(
    table: Table, layouts: Sequence[Layout], reading: Reading, stated: Mapping[str, str], spell: Callable[[str], str]
) -> NoLayoutError:
    """Ask for the roles that are missing from the layout that comes closest."""
    stated_only = set(stated.values()) - {IGNORE}
    candidates = [layout for layout in layouts if not layout.refusal and stated_only <= layout.names.keys()]
    candidates = [layout for layout in candidates if not layout.is_rare] or candidates
    if not candidates:
        listed = ", ".join(sorted(stated_only))
        return NoLayoutError(
            f"No layout of a table has all of the roles {listed}. Change `columns`.", setting="columns"
        )

    def closeness(layout: Layout) -> tuple[int, bool, bool]:
        """Rank a layout by its roles filled, then by whether the rest can be, then by whether no column is spare."""
        roles = assign_roles(table, layout, stated, spell)
        missing = layout.required.keys() - roles.values()
        free = [one for one in _columns_without_role(table, roles, stated) if is_content(one, table)]
        can_be_filled = all(any(layout.accepts(role, one) for one in free) for role in missing)
        return len(layout.required) - len(missing), can_be_filled, len(free) == len(missing)

    layout = max(candidates, key=closeness)
    known = assign_roles(table, layout, stated, spell)
    missing = [role for role in layout.required if role not in known.values()]
    free = [one.name for one in _columns_without_role(table, known, stated) if one.values]
    free = [name for name in free if not is_split_column(table.columns[name])]
    content = [name for name in free if is_content(table.columns[name], table)]
    if len(content) > len(missing):  # Sentences come first, before such as names and addresses.
        content.sort(key=lambda name: not any(len(str(value).split()) > 2 for value in table.columns[name].values))
    content.sort(key=lambda name: not re.search(r"[^\W\d_]", str(table.columns[name].values[0])))  # Numbers last.
    offered = content
    if len(content) < len(missing):
        offered = content + [name for name in free if name not in content]
    choices = {}
    for roles in itertools.islice(_ways_to_fill(missing, offered, table, layout), MOST_CHOICES):
        choices[with_roles(reading, roles)] = " and ".join(f"{name} is the {role}" for name, role in roles.items())
    example = next(iter(choices), ",".join(f"NAME={role}" for role in missing))
    return NoLayoutError(
        f"{table.file} does not say which column is the {' and which the '.join(missing)}: it has "
        f"{name_a_few(list(table.columns))}. Say so, as in `columns={example}`, or give it a header with "
        f"{' and '.join(names.split()[0] for names in layout.required.values())}.",
        setting="columns",
        choices=choices,
    )


def _ways_to_fill(roles: Sequence[str], names: Sequence[str], table: Table, layout: Layout) -> Iterator[dict[str, str]]:
    """Yield each way to give these roles to different columns, beginning with the columns whose values suit them."""
    candidates = []
    for role in roles:
        suited = [name for name in names if layout.accepts(role, table.columns[name])]
        candidates.append(suited + [name for name in names if name not in suited])
    for chosen in itertools.product(*candidates):
        if len(set(chosen)) == len(roles):
            yield dict(zip(chosen, roles, strict=True))


def _unknown_columns_error(table: Table, match: Match, reading: Reading, unknown: list[Column]) -> InputError:
    """Ask what the leftover columns are.

    The first choice ignores them all. The others give the first column a role, and the next run asks about the rest.
    """
    names = [column.name for column in unknown]
    ignoring = with_roles(reading, dict.fromkeys(names, IGNORE))
    choices = {ignoring: f"train without {name_a_few(names)}"}
    for role in match.layout.optional:
        is_free = role in match.layout.several or role not in match.roles.values()
        if is_free and match.layout.accepts(role, unknown[0]):
            choices[with_roles(reading, {names[0]: role})] = f"{names[0]} {_FLAG_MEANINGS.get(role, f'is the {role}')}"
    sample = " ".join(str(unknown[0].values[0]).split())[:60]
    return InputError(
        f"{table.file} has {'a column' if len(names) == 1 else 'columns'} that nbmem does not know, and that may "
        f"change what a row means: {name_a_few(names)}. For instance, {names[0]} holds {sample!r}. To train without "
        f"{'it' if len(names) == 1 else 'them'}, set `columns={ignoring}`. In place of ignore, a role may be "
        f"{', '.join(match.layout.names)}.",
        setting="columns",
        choices=choices,
    )


def _note_columns(table: Table, match: Match, reading: Reading) -> None:
    roles = match.roles
    used = []
    unused = []
    for name in table.columns:
        if name in match.splits.columns:
            used.append(name)
        elif name not in roles:
            unused.append(name)
        elif plain(name) == roles[name]:
            used.append(name)
        else:
            used.append(f"{name} as {roles[name]}")
    text = f"columns used: {', '.join(used)}."
    if unused:
        text += f" Not used: {name_a_few(unused)}."
    reading.note(table.file, text)


def name_a_few(names: Sequence[str]) -> str:
    """Return the first few names, for a message."""
    shown = ", ".join(name[:40] for name in names[:SHOWN_COLUMNS])
    if len(names) > SHOWN_COLUMNS:
        return f"{shown} and {len(names) - SHOWN_COLUMNS:,} more"
    return shown
