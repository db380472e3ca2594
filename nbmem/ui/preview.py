"""What was read from the user's data, as HTML: a few examples, how they were read, and each one that was skipped."""

from pathlib import Path

from nbmem.data.clips import Clip
from nbmem.data.conversations import Preview
from nbmem.data.examples import Example, Listing
from nbmem.data.illustrated import Illustrated, IllustratedPreview, pictures_of
from nbmem.data.pictures import Edit, Picture
from nbmem.data.split import hold_out
from nbmem.places import cache_home
from nbmem.ui.elements import div, folded, heading, plain, quiet, table
from nbmem.ui.media import example_html, input_html
from nbmem.ui.terminal import shown_indices, tokens_text
from nbmem.ui.wording import in_panel_words
from nbmem.units import format_seconds

SHOWN_SKIPS = 1000
SHOWN_LEAD_IN_CHARACTERS = 120  # Of a long text before the first trained token.
SHORTEST_CUT_CHARACTERS = 30
TOKENS_HELP = (
    "The model learns to write the part that is marked. It reads in tokens, which are pieces of words, and has signs "
    "of its own for who speaks."
)
TURN_LINES = 3  # A user's turn takes so many in most templates, up to the answer's first word.


def preview_html(listing: Listing, validation: Listing | None) -> str:
    """Return the preview of `data`, and of `validation_data` if there is any."""
    if validation:
        return _listing_html(listing, "examples") + _listing_html(
            validation, "held out for validation", shows_examples=False
        )
    if listing.examples and isinstance(listing.examples[0], Preview):  # The split is of rows, before they are tokens.
        return _listing_html(listing, "examples as the model will see them")
    _, held_out = hold_out(listing.examples)
    return _listing_html(listing, f"examples, of which {len(held_out):,} are held out for validation")


def _listing_html(listing: Listing, noun: str, shows_examples: bool = True) -> str:
    examples = listing.examples
    spread = [examples[index] for index in shown_indices(len(examples))] if shows_examples else []
    sound_s = sum(example.duration_s for example in examples if isinstance(example, Clip))
    length = quiet(f"{format_seconds(sound_s)} of sound") if sound_s else ""

    sentences = list(listing.notices)
    if spread and isinstance(spread[0], Preview):
        sentences.insert(0, f"{TOKENS_HELP} {tokens_text(examples)}")
    return (
        heading(f"{len(examples):,} {noun}", length)
        + div("examples", *map(_example_html, spread))
        + div("help", " ".join(plain(in_panel_words(sentence)) for sentence in sentences))
        + _skipped_html(listing)
    )


def _example_html(example: Example) -> str:
    if isinstance(example, Clip | Picture):
        return f"<div>{_media_html(example)}{plain(example.text)} {quiet(_short(example.file))}</div>"
    if isinstance(example, Preview):
        return _tokenized_html(example)
    pictures = "".join(map(input_html, pictures_of(example.turns))) if isinstance(example, Illustrated) else ""
    return f"<div>{quiet(_short(example.place))}{pictures}<pre>{plain(example.text)}</pre></div>"


def _media_html(example: Clip | Picture) -> str:
    """Return a clip or a picture. An edit follows the pictures that it is made from, and a mask its picture."""
    before = example.control_pictures if isinstance(example, Edit) else []
    mask = input_html(example.mask) if isinstance(example, Picture) and example.mask else ""
    return "".join(map(example_html, [*before, example])) + mask


def _tokenized_html(example: Preview) -> str:
    title = f"{_short(example.place)}: {example.tokens:,} tokens, {example.trained_tokens:,} trained"
    pictures = "".join(map(input_html, example.pictures)) if isinstance(example, IllustratedPreview) else ""
    pieces = example.pieces()
    (lead_in, _), *rest = pieces
    if len(lead_in) <= SHOWN_LEAD_IN_CHARACTERS + SHORTEST_CUT_CHARACTERS or not rest:
        return f"<div>{quiet(title)}{pictures}{_marked_html(pieces)}</div>"
    # A long system prompt is the same in every example, and would push the question and its answer out of sight.
    lines = lead_in[-SHOWN_LEAD_IN_CHARACTERS:].splitlines(keepends=True)
    whole_lines = lines[1:] if len(lines) > TURN_LINES else lines
    ending = [("…" + "".join(whole_lines), False), *rest]
    return f"<div>{quiet(title)}{pictures}{_marked_html(ending)}{folded('From its start', _marked_html(pieces))}</div>"


def _marked_html(pieces: list[tuple[str, bool]]) -> str:
    marked = "".join(f"<mark>{plain(text)}</mark>" if trains else plain(text) for text, trains in pieces)
    return f"<pre>{marked}</pre>"


def _skipped_html(listing: Listing) -> str:
    skipped = listing.skipped
    if not skipped:
        return ""
    reasons = [(plain(_short(one.file)), plain(in_panel_words(one.reason))) for one in skipped[:SHOWN_SKIPS]]
    more = quiet(f"These are the first {SHOWN_SKIPS:,}.") if len(skipped) > SHOWN_SKIPS else ""
    return folded(f"{len(skipped):,} skipped", table(reasons, scrolls=True) + more, tone="warning")


def _short(file: str) -> str:
    """Return a file's name with its folder's, because files in different folders often share a name."""
    path = Path(file)
    if path.parent.parent == cache_home() / "data":  # A zip's top folder, whose name is the cache's own.
        return path.name
    return str(Path(*path.parts[-2:]))
