"""Finds the parts of captions and prompts that would not reach the network: unknown characters, and cut ends."""

from collections.abc import Collection, Mapping, Sequence

from nbmem.errors import InputError
from nbmem.models.diffusion.text_encoders import TextEncoder

MOST_UNKNOWN_SHARE = 0.5
# A message shows at most this many unknown pieces of text, and this many characters of each.
SHOWN_PIECES = 8
SHOWN_CHARACTERS = 20


def require_readable(encoder: TextEncoder, captions: Collection[str]) -> None:
    """Raise if the encoder's vocabulary lacks most of the captions' characters.

    All captions would then look alike to the network, as Chinese ones do to Flux, and it would learn to ignore them.
    """
    if encoder.tokenizer is None:
        return
    unknown = [piece for text in captions for piece in encoder.unknown_pieces(text)]
    characters = sum(len(word) for text in captions for word in text.split())
    if sum(map(len, unknown)) > MOST_UNKNOWN_SHARE * characters:
        raise InputError(
            f"This model's {encoder.title} cannot read most of the captions: its vocabulary lacks {_shown(unknown)}. "
            "Translate them, give one caption for all with `prompt`, or train a model that reads every script, such "
            "as flux.2-klein-4b or z-image.",
            setting="prompt",
        )


def lost_text_notices(encoders: Sequence[TextEncoder], texts: Mapping[str, str], kind: str) -> list[str]:
    """Return a sentence on each way in which these texts lose something.

    `texts` maps each text to how a message refers to it, such as "that of cat.png". `kind` is their plural noun, such
    as "captions". The last of `encoders` is the main one, and only its cuts are reported.
    """
    main = encoders[-1]
    if main.tokenizer is None:
        return []
    notices = []
    for encoder in encoders:
        unknown = {text: encoder.unknown_pieces(text) for text in texts}
        affected = [text for text in texts if unknown[text]]
        if affected:
            pieces = [piece for text in affected for piece in unknown[text]]
            notices.append(
                f"{encoder.title} cannot read all of {len(affected)} of the {len(texts)} {kind}, such as "
                f"{texts[affected[0]]}. Its vocabulary lacks {_shown(pieces)}, so it sees one unknown token for each. "
                "Reword or translate what matters."
            )
    cut = [text for text in texts if main.cuts(text)]
    if cut:
        notices.append(
            f"{len(cut)} of the {len(texts)} {kind} are cut to {main.lengths.most} tokens, such as {texts[cut[0]]}. "
            "Put what matters first."
        )
    return notices


def _shown(pieces: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(piece[:SHOWN_CHARACTERS] for piece in pieces))
    return " ".join(distinct[:SHOWN_PIECES])
