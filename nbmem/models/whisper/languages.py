"""Whisper's languages and tasks: the names that people give them, and the scripts that the languages use."""

import difflib
import functools
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import regex

TASKS = ("transcribe", "translate")
_CODES_AND_NAMES = """
    af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian bg:bulgarian bn:bengali
    bo:tibetan br:breton bs:bosnian ca:catalan cs:czech cy:welsh da:danish de:german el:greek en:english
    es:spanish et:estonian eu:basque fa:persian fi:finnish fo:faroese fr:french gl:galician gu:gujarati ha:hausa
    haw:hawaiian he:hebrew hi:hindi hr:croatian ht:haitian_creole hu:hungarian hy:armenian id:indonesian
    is:icelandic it:italian ja:japanese jw:javanese ka:georgian kk:kazakh km:khmer kn:kannada ko:korean la:latin
    lb:luxembourgish ln:lingala lo:lao lt:lithuanian lv:latvian mg:malagasy mi:maori mk:macedonian ml:malayalam
    mn:mongolian mr:marathi ms:malay mt:maltese my:myanmar ne:nepali nl:dutch nn:nynorsk no:norwegian oc:occitan
    pa:punjabi pl:polish ps:pashto pt:portuguese ro:romanian ru:russian sa:sanskrit sd:sindhi si:sinhala sk:slovak
    sl:slovenian sn:shona so:somali sq:albanian sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil te:telugu
    tg:tajik th:thai tk:turkmen tl:tagalog tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek vi:vietnamese
    yi:yiddish yo:yoruba yue:cantonese zh:chinese
"""
# The English name of each language, by Whisper's code for it.
LANGUAGES = {code: name.replace("_", " ") for code, name in re.findall(r"(\w+):(\w+)", _CODES_AND_NAMES)}
UNKNOWN_LANGUAGE_ADVICE = "For a language that Whisper lacks, name the closest related one that has the same script"

# Names and codes that Unicode's locale data does not connect with Whisper's.
_OTHER_LANGUAGE_NAMES = {
    "jv": "jw",
    "fil": "tl",
    "nb": "no",
    "mandarin": "zh",
    "farsi": "fa",
    "flemish": "nl",
    "castilian": "es",
    "valencian": "ca",
    "moldovan": "ro",
    "haitian": "ht",
    "sinhalese": "si",
}
_OTHER_TASK_NAMES = {"transcription": "transcribe", "asr": "transcribe", "translation": "translate", "ast": "translate"}

# The languages that are written in each script other than Latin, under Unicode's name for the script.
_NOT_LATIN = {
    "Arabic": "ar fa pa ps sd ur",
    "Armenian": "hy",
    "Bengali": "as bn",
    "Cyrillic": "az ba be bg bs kk mk mn ru sr tg tk tt uk uz",
    "Devanagari": "hi mr ne sa sd",
    "Ethiopic": "am",
    "Georgian": "ka",
    "Greek": "el",
    "Gujarati": "gu",
    "Gurmukhi": "pa",
    "Han": "ja yue zh",
    "Hangul": "ko",
    "Hebrew": "he yi",
    "Hiragana": "ja",
    "Kannada": "kn",
    "Katakana": "ja",
    "Khmer": "km",
    "Lao": "lo",
    "Malayalam": "ml",
    "Myanmar": "my",
    "Sinhala": "si",
    "Tamil": "ta",
    "Telugu": "te",
    "Thai": "th",
    "Tibetan": "bo",
}
_ALSO_LATIN = {"az", "bs", "sr", "tk", "uz"}
_LANGUAGES_BY_SCRIPT = {script: set(codes.split()) for script, codes in _NOT_LATIN.items()}
_LANGUAGES_BY_SCRIPT["Latin"] = set(LANGUAGES).difference(*_LANGUAGES_BY_SCRIPT.values()) | _ALSO_LATIN
_LETTER_OF_SCRIPT = regex.compile("|".join(rf"(?P<{name}>\p{{Script={name}}})" for name in _LANGUAGES_BY_SCRIPT))
OTHER_SCRIPT = "an uncommon script"
# A script counts if it has at least this share of the letters. The share is low because one borrowed English word
# has as many letters as a Chinese sentence.
LEAST_SCRIPT_SHARE = 0.15


def language_code(name: str) -> str:
    """Return Whisper's code for `sw`, `swa`, `sw-KE`, `Kiswahili`, `<|sw|>` or `Kenyan Swahili`. Empty if unknown."""
    name = name.strip("<|> ").lower()
    if not name or name in LANGUAGES:
        return name
    without_region = re.split(r"\s*[-_(,]", name)[0]
    last_word = name.rpartition(" ")[2]
    for form in (name, without_region, last_word):
        if form in _codes_by_name():
            return _codes_by_name()[form]
    return ""


def task_name(name: str) -> str:
    """Return Whisper's name for a task, such as `transcribe` for `ASR`. Empty if unknown."""
    name = name.strip("<|> ").lower()
    if name in TASKS:
        return name
    return _OTHER_TASK_NAMES.get(name, "")


def parse_language(value: Any) -> str:
    """Read the `language` option. The error says what is expected, as a setting's parser must."""
    code = language_code(str(value))
    if code:
        return code
    near = difflib.get_close_matches(str(value).lower(), LANGUAGES.values(), n=1, cutoff=0.8)
    advice = f"Perhaps you meant {near[0].title()}" if near else UNKNOWN_LANGUAGE_ADVICE
    raise ValueError(f"one of Whisper's languages, by code (sw) or by name (Swahili). {advice}")


def describe_language(code: str) -> str:
    """Return a language as messages name it: Swahili (sw)."""
    return f"{LANGUAGES[code].title()} ({code})"


def main_scripts(texts: Iterable[str]) -> list[str]:
    """Return the scripts that hold a fair share of these texts' letters, the commonest first."""
    characters: Counter[str] = Counter()
    for text in texts:
        characters.update(text)
    letters_by_script: Counter[str] = Counter()
    for character, count in characters.items():
        if character.isalpha():
            found = _LETTER_OF_SCRIPT.match(character)
            letters_by_script[str(found.lastgroup) if found else OTHER_SCRIPT] += count
    least = LEAST_SCRIPT_SHARE * letters_by_script.total()
    return [script for script, count in letters_by_script.most_common() if count >= least]


def languages_written_in(scripts: Iterable[str]) -> set[str]:
    """Return the languages that use any of these scripts. Given no script, as for digits alone, return them all."""
    groups = [_LANGUAGES_BY_SCRIPT.get(script, set()) for script in scripts]
    if not groups:
        return set(LANGUAGES)
    return set().union(*groups)


@functools.cache
def _codes_by_name() -> dict[str, str]:
    """Map each language's name in English and in itself, and its three-letter and former codes, to Whisper's code."""
    from babel import Locale, core, localedata

    codes = {code: code for code in LANGUAGES} | _OTHER_LANGUAGE_NAMES
    names = {alias: codes[code] for alias, code in core.get_global("language_aliases").items() if code in codes}
    for code in filter(localedata.exists, codes):
        locale = Locale(code)
        for name in (locale.english_name, locale.language_name):
            names[str(name).lower()] = codes[locale.language]
    return names | codes | {name: code for code, name in LANGUAGES.items()}
