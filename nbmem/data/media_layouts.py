"""The known layouts of a list of sound, picture or video files. A new layout is one row in one of these tables.

The roles are `file`, `text`, `start`, `end`, `duration`, `times` (a start and an end in one cell), `pieces` (a list of
timed texts), `speaker`, `language` and `task`. `rows.make_row` reads them.
"""

from nbmem.data import times
from nbmem.data.layouts import Layout, plain
from nbmem.data.suffixes import is_media_name
from nbmem.data.tables import Column


def spell(name: str) -> str:
    """Return a column's name as it is compared: without the objects around it, and a time's without its unit."""
    _, dot, key = name.rpartition(".")
    is_nested = bool(dot) and key.isidentifier()
    return times.bare_name(plain(key if is_nested else name))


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


FILE = (
    "file_name file_path file audio_filepath audio_path audio_file audio_filename wav_filename wav_path wav_file "
    "image_path image_file image_filename img_path video_path video_file path audio wav image img video "
    "clip name id key"
)
TEXT = (
    "transcription transcript caption text sentence txt normalized_text normalized_transcription transcriptions "
    "transcripts captions prompt description utterance"
)
_TIMES = {
    "start": "start start_time start_s start_sec start_seconds begin begin_time offset start_ms start_time_ms onset",
    "end": "end end_time end_s end_sec end_seconds stop stop_time end_ms end_time_ms",
    "duration": "duration duration_s duration_sec duration_seconds duration_ms",
    "times": "timestamp timestamps times time time_range span interval range segment",
}
_VOICE = {
    "speaker": "speaker speaker_id speaker_name spk spk_id client_id",
    "language": "language lang locale language_code lang_code",
    "task": "task",
}
_CHECKS = {
    "start": _holds_times,
    "end": _holds_times,
    "duration": _holds_times,
    "times": holds_pairs,
    "pieces": holds_objects,
    "text": lambda column: not holds_objects(column),
}

_ANY_METADATA = (
    "note notes comment comments remark remarks title source origin dataset corpus collection category topic genre "
    "author creator artist uploader owner credit copyright attribution annotator format codec mime_type extension size "
    "duration length dur width height resolution aspect_ratio fps frames frame_rate original_path original_full_path "
    "original_file original_filename original_name source_file folder directory set partition fold year score"
)
# Of Common Voice, LibriSpeech, LibriTTS, FLEURS, VoxPopuli, GigaSpeech, MLS, MInDS-14, VCTK, NeMo and Whisper.
_SPEECH_METADATA = (
    "up_votes down_votes age age_group gender sex accent accents variant dialect region country city native_language "
    "segment sentence_domain domain raw_transcription raw_transcript raw_text raw_sentence original_text text_original "
    "text_normalized normalized normalised normalised_text normalized_sentence text_no_preprocessing spoken_text "
    "is_gold_transcript english_transcription intent intent_class chapter book session microphone mic device emotion "
    "style ipa phonemes phones phonetic pinyin phonetic_detail word_detail dialect_region sentence_type pred_text "
    "sampling_rate sample_rate channels array words word_segments tokens wer cer snr taskname pnc"
)
# Of Hugging Face's image folders, LAION, DiffusionDB, COCO and OpenVid.
_PICTURE_METADATA = (
    "class class_name style medium photographer camera location seed step steps cfg guidance sampler scheduler model "
    "negative_prompt user_name nsfw image_nsfw prompt_nsfw similarity aesthetic exif status error_message language "
    "camera_motion sentids"
)
_SPEECH = f"{_ANY_METADATA} {_SPEECH_METADATA}"
_PICTURES = f"{_ANY_METADATA} {_PICTURE_METADATA}"


def _refused(title: str, first: str, second: str, refusal: str) -> Layout:
    """Return the layout of a table whose rows have two pictures, which no model here can train on."""
    checks = {"first": holds_files, "second": holds_files}
    return Layout(title, {"second": second, "first": first}, refusal=refusal, checks=checks)


UNTRAINABLE = (
    _refused(
        "preference pairs of pictures",
        "chosen chosen_image image_0 jpg_0 winner preferred",
        "rejected rejected_image image_1 jpg_1 loser",
        "nbmem cannot train on preferences between pictures. List only the better ones, each with its caption.",
    ),
    _refused(
        "pictures before and after an edit",
        f"{FILE} input_image source_image original_image before_image src_img source_img input source original before",
        "edited_image edited edited_img edited_file_name edited_image_path edit_image target_image target_img "
        "target_path target_file_name target_video tgt_img output_image output_img result_image after_image after "
        "target output",
        "nbmem cannot train edits, or anything else that makes one picture of another. To train on one side alone, "
        "list those pictures with captions that describe them.",
    ),
    _refused(
        "control pictures or masks",
        FILE,
        "control control_image control_images control_path control_image_path control_video conditioning_image "
        "conditioning conditioning_file_name condition condition_image cond_image guide hint canny depth depth_map "
        "pose reference reference_image ref_image source_image input_image original_image before_image first_frame "
        "mask mask_image mask_path mask_file mask_file_name",
        "nbmem trains on whole pictures and their captions alone. To do that, give the other column the role ignore, "
        "as in `columns=NAME=ignore`.",
    ),
)

SPEECH = (
    Layout(
        "speech with transcripts",
        required={"file": FILE, "text": TEXT},
        optional=_TIMES | _VOICE | {"pieces": "segments"},
        metadata=_SPEECH,
        checks=_CHECKS,
    ),
    Layout(
        "recordings with timed texts",
        required={"file": FILE, "pieces": "segments"},
        optional=_TIMES | _VOICE,
        metadata=_SPEECH,
        checks=_CHECKS,
    ),
)
CAPTIONED_PICTURES = (
    *UNTRAINABLE,
    Layout("pictures with captions", {"file": FILE, "text": TEXT}, metadata=_PICTURES, checks=_CHECKS),
)
CAPTIONED_VIDEOS = (
    *UNTRAINABLE,
    Layout("videos with captions", {"file": FILE, "text": TEXT}, _TIMES, metadata=_PICTURES, checks=_CHECKS),
)
PICTURES = (*UNTRAINABLE, Layout("pictures", {"file": FILE}, metadata=_PICTURES))
VIDEOS = (*UNTRAINABLE, Layout("videos", {"file": FILE}, _TIMES, metadata=_PICTURES, checks=_CHECKS))

# One of the timed texts in a row's `pieces`. whisper.cpp calls its times `from` and `to`.
PIECE = Layout(
    "a timed text",
    required={"text": TEXT},
    optional=_TIMES | _VOICE | {"start": f"{_TIMES['start']} from", "end": f"{_TIMES['end']} to"},
    checks=_CHECKS,
)
