"""The known layouts of a list of sound, picture or video files. A new layout is one row in one of these tables.

The roles are `file`, `text`, `start`, `end`, `duration`, `times` (a start and an end in one cell), `pieces` (a list of
timed texts), `speaker`, `language`, `target_language`, `task`, `channel`, `control` (a picture before an edit), `mask`,
and the flags `good` and `bad`. `rows.make_row` reads them.
"""

import re

from nbmem.data import times
from nbmem.data.channels import LETTERS
from nbmem.data.layouts import Layout, plain
from nbmem.data.rows import as_flag
from nbmem.data.suffixes import is_media_name
from nbmem.data.tables import Column


def spell(name: str) -> str:
    """Return a column's name as it is compared: without outer objects, a time's unit or a control picture's number."""
    _, dot, key = name.rpartition(".")
    is_nested = bool(dot) and key.isidentifier()
    spelled = plain(key if is_nested else name)
    return "control" if re.fullmatch(r"(?:control|ctrl)(?:path|image|img)?\d+", spelled) else times.bare_name(spelled)


def holds_files(column: Column) -> bool:
    """Return whether most of a column's values are the names of media files, or lists of those."""
    names = [value[0] if isinstance(value, list) else value for value in column.values]
    return sum(map(is_media_name, names)) > len(names) / 2


def _holds_times(column: Column) -> bool:
    """Return whether it can be a column of times. One called `start` may hold dates, and one called `from` names."""
    return not column.values or any(times.is_time(value) for value in column.values)


def holds_pairs(column: Column) -> bool:
    """Return whether a column has a start and an end in each cell."""
    return sum(1 for value in column.values if times.as_pair(value)) > len(column.values) / 2


def holds_objects(column: Column) -> bool:
    """Return whether a column holds lists of objects."""
    return any(isinstance(value, list) and isinstance(value[0], dict) for value in column.values)


def _holds_flags(column: Column) -> bool:
    """Return whether each cell says yes or no. Under `status` or `quality` it takes a word, as 0 may be the best."""
    needs_words = spell(column.name) in ("status", "quality")
    if needs_words and not all(str(value).strip().isalpha() for value in column.values):
        return False
    return all(as_flag(value) is not None for value in column.values)


def _holds_channels(column: Column) -> bool:
    """Return whether a column names audio channels. One called `channel` may as well hold a YouTube channel."""
    names = [str(value).strip().lower() for value in column.values]
    return all(name in LETTERS or re.fullmatch(r"\d", name) for name in names)


# Each string of names holds the column names for one role, with spaces between them.
FILE = (
    "file_name file_path file audio_filepath audio_path audio_file audio_filename wav_filename wav_path wav_file "
    "image_path image_file image_filename img_path video_path video_file path audio wav image img video "
    "clip name id key"
)
TEXT = (
    "transcription transcript caption text sentence txt normalized_text normalized_transcription transcriptions "
    "transcripts captions prompt description utterance text_tn wrd tgt_text cap"
)
_TIMES = {
    "start": "start start_time start_s start_sec start_seconds begin begin_time offset start_ms start_time_ms onset "
    "from from_s from_sec from_ms",
    "end": "end end_time end_s end_sec end_seconds stop stop_time end_ms end_time_ms to to_s to_sec to_ms",
    "duration": "duration duration_s duration_sec duration_seconds duration_ms",
    "times": "timestamp timestamps times time time_range span interval range segment",
}
_VOICE = {
    "speaker": "speaker speaker_id speaker_name spk spk_id client_id",
    "language": "language lang locale language_code lang_code source_lang source_language src_lang",
    "target_language": "target_lang target_language tgt_lang",
    "task": "task taskname",
    "channel": "channel channel_selector channel_id channel_index",
}
# `is_valid` is not among these, because fastai marks its validation rows so.
_FLAGS = {
    "good": "good is_good valid ok is_ok keep include use usable accepted approved is_approved correct "
    "is_correct status verdict quality",
    "bad": "bad is_bad invalid is_invalid exclude excluded skip skipme ignore drop discard reject rejected delete "
    "deleted is_deleted",
}
FLAG_ROLES = tuple(_FLAGS)
SEVERAL_ROLES = (*FLAG_ROLES, "control")  # The roles that several columns may have.
_MASK = {"mask": "mask mask_image mask_path mask_file mask_file_name mask_image_path loss_mask"}
_BEFORE = "input_image source_image original_image before_image src_img source_img input source original before"
_AFTER = (
    "edited_image edited edited_img edited_file_name edited_image_path edit_image target_image target_img "
    "target_path target_file_name target_video tgt_img output_image output_img result_image after_image after "
    "target output"
)
_CONTROL = (
    "control control_image control_images control_path control_image_path control_video conditioning_image "
    "conditioning conditioning_file_name condition condition_image cond_image guide hint canny depth depth_map "
    "pose reference reference_image ref_image source_image input_image original_image before_image first_frame"
)
_INSTRUCTION = "instruction edit_instruction editing_instruction edit_prompt edit"
# Roles and names that nbmem 0.1 did not know. A run that it began goes on without them.
NEWER_ROLES = (*FLAG_ROLES, "channel", "target_language", "mask")
NEWER_NAMES = re.compile("(?:from|to)(?:s|sec|ms)?|(?:source|src)lang(?:uage)?|taskname")
_CHECKS = {
    "start": _holds_times,
    "end": _holds_times,
    "duration": _holds_times,
    "times": holds_pairs,
    "pieces": holds_objects,
    "channel": _holds_channels,
    "mask": holds_files,
    "good": _holds_flags,
    "bad": lambda column: _holds_flags(column) or spell(column.name) == "skipme",  # NeMo writes a reason there.
    "text": lambda column: not holds_objects(column),
}

_ANY_METADATA = (
    "note notes comment comments remark remarks title source origin dataset corpus collection category topic genre "
    "author creator artist uploader owner credit copyright attribution annotator format codec mime_type extension size "
    "duration length dur width height resolution aspect_ratio fps frames frame_rate original_path original_full_path "
    "original_file original_filename original_name source_file folder directory set partition fold year score "
    "sources reader narrator album"
)
# Of Common Voice, LibriSpeech, LibriTTS, FLEURS, VoxPopuli, GigaSpeech, MLS, MInDS-14, VCTK, NeMo and Whisper.
_SPEECH_METADATA = (
    "up_votes down_votes age age_group gender sex accent accents variant dialect region country city native_language "
    "segment sentence_domain domain raw_transcription raw_transcript raw_text raw_sentence original_text text_original "
    "text_normalized normalized normalised normalised_text normalized_sentence text_no_preprocessing spoken_text "
    "is_gold_transcript english_transcription intent intent_class chapter book session microphone mic device emotion "
    "style ipa phonemes phones phonetic pinyin phonetic_detail word_detail dialect_region sentence_type pred_text "
    "sampling_rate sample_rate channels array words word_segments tokens wer cer snr pnc "
    "tags environment channel_ids"
)
# Of Hugging Face's image folders, LAION, DiffusionDB, COCO and OpenVid.
_PICTURE_METADATA = (
    "class class_name style medium photographer camera location seed step steps cfg guidance sampler scheduler model "
    "negative_prompt user_name nsfw image_nsfw prompt_nsfw similarity aesthetic exif status error_message language "
    "camera_motion sentids thumbnail"
)
_SPEECH = f"{_ANY_METADATA} {_SPEECH_METADATA}"
_PICTURES = f"{_ANY_METADATA} {_PICTURE_METADATA}"


def _refused(title: str, first: str, second: str, refusal: str, dispensable: str = "") -> Layout:
    """Return the layout of a table whose rows have two pictures, which the model cannot train on."""
    checks = {"first": holds_files, "second": holds_files}
    return Layout(title, {"second": second, "first": first}, refusal=refusal, dispensable=dispensable, checks=checks)


_PREFERENCES = _refused(
    "preference pairs of pictures",
    "chosen chosen_image image_0 jpg_0 winner preferred",
    "rejected rejected_image image_1 jpg_1 loser",
    "nbmem cannot train on preferences between pictures. List only the better ones, each with its caption.",
)
CANNOT_EDIT = "This model cannot learn to make one picture of another, but `model=flux.2-klein-4b` can."
# What a model that cannot edit refuses.
UNTRAINABLE = (
    _PREFERENCES,
    _refused(
        "pictures before and after an edit",
        f"{FILE} {_BEFORE}",
        _AFTER,
        f"{CANNOT_EDIT} To train on one side alone, list those pictures with captions that describe them.",
    ),
    _refused(
        "control pictures",
        FILE,
        _CONTROL,
        f"{CANNOT_EDIT} This one can train on the other pictures and their captions alone.",
        dispensable="second",
    ),
)

SPEECH = (
    Layout(
        "speech with transcripts",
        required={"file": FILE, "text": TEXT},
        optional=_TIMES | _VOICE | _FLAGS | {"pieces": "segments"},
        several=FLAG_ROLES,
        metadata=_SPEECH,
        checks=_CHECKS,
    ),
    Layout(
        "recordings with timed texts",
        required={"file": FILE, "pieces": "segments"},
        optional=_TIMES | _VOICE | _FLAGS,
        several=FLAG_ROLES,
        metadata=_SPEECH,
        checks=_CHECKS,
    ),
)


def _visual(title: str, required: dict[str, str], optional: dict[str, str]) -> tuple[Layout, ...]:
    """Return the layouts for a model of pictures or videos: those that it refuses, and then its own."""
    return *UNTRAINABLE, Layout(title, required, optional | _MASK | _FLAGS, FLAG_ROLES, _PICTURES, checks=_CHECKS)


CAPTIONED_PICTURES = _visual("pictures with captions", {"file": FILE, "text": TEXT}, {})
CAPTIONED_VIDEOS = _visual("videos with captions", {"file": FILE, "text": TEXT}, _TIMES)
PICTURES = _visual("pictures", {"file": FILE}, {})
VIDEOS = _visual("videos", {"file": FILE}, _TIMES)


def _edits(title: str, required: dict[str, str]) -> Layout:
    """Return the layout of a table whose rows each have a picture after an edit, and those that it was made from."""
    metadata = f"{_PICTURES} original_prompt edited_prompt"  # InstructPix2Pix describes both sides.
    checks = _CHECKS | {"file": holds_files, "control": holds_files}
    return Layout(title, required, _MASK | _FLAGS, SEVERAL_ROLES, metadata, is_rare=True, checks=checks)


def _pictures_or_edits(text: dict[str, str], pictures: Layout) -> tuple[Layout, ...]:
    """Return the layouts for a model that can edit. Beside an `edited_image`, a plain `image` is the one before."""
    return (
        _PREFERENCES,
        _edits("pictures before and after an edit", {"file": _AFTER, "control": f"{_BEFORE} {_CONTROL} {FILE}"} | text),
        _edits("pictures with control pictures", {"file": FILE, "control": f"{_CONTROL} {_BEFORE}"} | text),
        pictures,
    )


CAPTIONED_EDITS = _pictures_or_edits({"text": f"{_INSTRUCTION} {TEXT}"}, CAPTIONED_PICTURES[-1])
EDITS = _pictures_or_edits({}, PICTURES[-1])
# What an edit is to be run on: the picture before it, and what to change.
TO_EDIT = Layout(
    "pictures to edit", {"file": f"{_BEFORE} {_CONTROL} {FILE}"}, {"text": f"{_INSTRUCTION} {TEXT}"}, checks=_CHECKS
)

# One of the timed texts in a row's `pieces`.
PIECE = Layout("a timed text", {"text": TEXT}, _TIMES | _VOICE | _FLAGS, FLAG_ROLES, checks=_CHECKS)
