"""Text files in whatever encoding they were saved, and the text in them tidied."""

import codecs
import re
import unicodedata
from pathlib import Path

from nbmem.data.examples import UnusableError
from nbmem.units import format_bytes

# Detectors mix up the Latin code pages, and miss the East Asian ones, on texts as short as a caption. So the first
# are told apart by their languages' letters, and the second by the bytes of their everyday characters.
_ALPHABETS = {
    "cp1252": "àâçéèêëîïôœùûü äöüßé áéíñóúü áàâãçéêíóôõú àèéìíïòóùúç åäæöøé éèëïóöü",
    "cp1250": "ąćęłńóśźż áčďéěíňóřšťúůýž áäčďéíĺľňóôšťúýž áéíóöőúüű čćđšž ăâîşţ",
    "cp1254": "âçğıİîöşûü",
    "cp1257": "ąčęėįšųūž āčēģīķļņšūž äöõüšž",
    "cp1258": "àáâăđèéêíóôơùúư\u0300\u0301\u0303\u0309\u0323",
}
_EVERYDAY_BYTES = {
    "cp932": rb"[\x81-\x83\x88-\x98][\x40-\xfc]",
    "cp949": rb"[\xa1\xa3\xb0-\xc8][\xa1-\xfe]",
    "gb18030": rb"[\xa1\xa3\xb0-\xd7][\xa1-\xfe]",
    "cp950": rb"[\xa1\xa4-\xc6][\x40-\x7e\xa1-\xfe]",
}
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874"]
# Letters where no Western language puts them, which is how other code pages look when read as Western.
_UNLIKE_WESTERN = re.compile(
    r"""
    è(?![b-df-hj-np-tv-z]{1,3}(?:e|[rl]e|s\b)|s\b|\b) | [aeiuyáí]è\b | \bÈ\w | [ìùò][a-zà-ÿ] | [aeo]ò
    | [^oiustrb\W]ù\b | [^aeis]sù\b | [^sdlunh\W]ì\b | [^trpjlçidm\W]à\b | [^cvlubd\W]ê\b | iê(?!n) | ê[kdg] | [aeiou]æ
    | [bdfkpz]ã\b | [aeiou]í[aeiou] | (?<![aeiou])[ïë]
    | ø[aioáíé] | [ptk]øe | \bøe | \w\wæ\b | œ(?![ui]) | ñ(?![aeiouáéíóú]) | õ(?!e) | ã[^oes\W]
    | û(?![trlsmnc]|\b) | ç(?![aouãõâôú]|\b) | â(?![tmncgplb]) | î(?![tnlmc])
    | [a-zà-ÿ][ÌÒÞ] | [À-ÿ]{4} | \w[¡-ª¬¯-³µ-¹¼-¿]\w
    """,
    re.VERBOSE,
)
_PUNCTUATION = re.compile(r"[\xa0\xad‘’‚“”„«»–—…€°©®™·•×´]|(?<!\w)[¡¿£§]|(?<![^\W\d])[ºª½²³](?![^\W\d])")


def read_text(file: Path, most_bytes: int) -> str:
    """The whole file, with every kind of line end as a newline."""
    try:
        if file.stat().st_size > most_bytes:
            raise UnusableError(file, f"is larger than the limit of {format_bytes(most_bytes)}")
        text = _decode(file.read_bytes())
    except OSError as error:
        raise UnusableError(file, f"cannot be opened ({error.strerror})") from error
    except UnicodeError as error:
        raise UnusableError(file, "is not UTF-8, and its encoding is unclear: save it as UTF-8") from error
    return re.sub("\r*\n|\r", "\n", text.replace("\ufeff", ""))


def tidy(text: str) -> str:
    """On one line, with plain spaces and no control codes, and with accents composed as tokenizers expect them."""
    one_line = re.sub(r" *[\t\n\r\xa0\u202f\u2028]\s*", " ", text)
    printable = re.sub(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f\ud800-\udfff]", "", one_line)
    return unicodedata.normalize("NFC", printable).strip()


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return raw.decode("utf-32")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    if raw.count(0) > max(1, len(raw) / 10):
        return raw.decode("utf-16-le" if raw[1::2].count(0) > raw[::2].count(0) else "utf-16-be")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        lenient = raw.decode(errors="replace")
        if len(re.findall("[^\x00-\x7f\ufffd]", lenient)) >= lenient.count("\ufffd"):
            raise  # UTF-8 with lines in another encoding among it, which no code page reads right.
        return raw.decode(_code_page(raw))


def _code_page(raw: bytes) -> str:
    from charset_normalizer import from_bytes

    words = b" ".join(word for word in re.split(rb'[\s,;|"]', raw) if not word.isascii())[:100_000]
    foreign_bytes = len(re.findall(rb"[\x80-\xff]", words))
    if foreign_bytes < 3 * len(re.findall(rb"[A-Za-z]", words)) + 4:
        fits = {page: _fit(words.decode(page, "replace"), alphabets) for page, alphabets in _ALPHABETS.items()}
        best = [page for page, fit in fits.items() if fit >= max(0.95, max(fits.values()) - 0.01)]
        unlike_western = _UNLIKE_WESTERN.search(words.decode("cp1252", "replace"))
        if len({words.decode(page, "replace") for page in best}) == 1 or ("cp1252" in best and not unlike_western):
            return best[0]
        if not best and not unlike_western and (foreign_bytes < 50 or fits["cp1252"] >= max(0.8, *fits.values())):
            return "cp1252"  # Names and loanwords from several Western languages.
    pairs = re.findall(rb"[\x80-\xff].?", words)
    for page, everyday in _EVERYDAY_BYTES.items():
        if len(pairs) > 7 and sum(bool(re.match(everyday, pair)) for pair in pairs) > 0.97 * len(pairs):
            return page
    guesses = [guess for guess in from_bytes(words, cp_isolation=_OTHER_SCRIPTS) if guess.coherence > 0.3]
    if guesses and all(guesses[0].coherence > other.coherence + 0.1 for other in guesses[1:]):
        return guesses[0].encoding
    raise UnicodeError


def _fit(text: str, alphabets: str) -> float:
    """The share of the letters beyond ASCII that one language accounts for."""
    letters = re.findall(r"[^\x00-\x7f]", _PUNCTUATION.sub("", text))
    known = max(sum(letter in alphabet + alphabet.upper() for letter in letters) for alphabet in alphabets.split())
    return known / len(letters) if letters else 1.0
