"""Word and character error rates, with no rule that holds for English alone."""

import unicodedata
from collections.abc import Sequence


def normalise(text: str) -> str:
    """Lower case, without punctuation or symbols. Combining marks stay: many scripts write their vowels with them."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("’", "")
    return " ".join("".join(" " if unicodedata.category(char)[0] in "PS" else char for char in text).split())


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """As fractions. `cer` ignores spaces, and is the one to read for a language written without them."""
    import jiwer

    pairs = [(normalise(said), normalise(heard)) for said, heard in zip(references, hypotheses, strict=True)]
    if not (pairs := [pair for pair in pairs if pair[0]]):
        return {}
    said, heard = map(list, zip(*pairs, strict=True))
    said_letters, heard_letters = ([text.replace(" ", "") for text in texts] for texts in (said, heard))
    return {"wer": jiwer.wer(said, heard), "cer": jiwer.cer(said_letters, heard_letters)}
