"""The types of example, and the keys that stored runs and caches were made with."""

import json

from nbmem.data.clips import Clip
from nbmem.data.examples import Listing, Skipped
from nbmem.data.files import visible
from nbmem.data.pictures import Picture, Video

CLIP = Clip("/a/b.wav", "hi", start_s=1.23456, duration_s=2.0, segments=((0.0, 2.0, "hi"),), language="sw")
PICTURE = Picture("/a/b.png", "one", captions=("one", "two"), height=3, width=4, is_recoloured=True, variant=1)
FRAMES = Video("/a/shot", start_s=5, duration_s=10, height=3, width=4)


def test_the_keys_are_those_that_the_first_release_hashed():
    """They are hashed by their repr, in which 5 and 5.0 differ."""
    assert repr(CLIP.fingerprint_key) == "('b.wav', 'hi', 1.235)"
    assert repr(CLIP.label_key) == "('hi', 1.235, 'sw', '')"
    assert repr(CLIP.seed_key) == "('b.wav', 1.23456, 0, 'hi')"
    assert repr(CLIP.encoder_key) == "((1.23456, 2.0, 0, 0, 0),)"
    assert repr(PICTURE.fingerprint_key) == "('b.png', 'one two', 0.0)"
    assert repr(PICTURE.encoder_key) == "((0.0, 0.0, 3, 4, 1), 'sRGB')"
    assert repr(FRAMES.encoder_key) == "((5, 10, 3, 4, 0),)"


def test_a_listing_goes_through_json_with_its_types():
    listing = Listing([CLIP, PICTURE, FRAMES], [Skipped("c.wav", "is empty")], ["A notice."], prior=[PICTURE])
    assert Listing.from_dict(json.loads(json.dumps(listing.to_dict()))) == listing


def test_only_windows_that_share_frames_overlap():
    assert FRAMES.overlaps(Video("/a/shot", start_s=14, duration_s=10))
    assert not FRAMES.overlaps(Video("/a/shot", start_s=15, duration_s=10))
    assert not FRAMES.overlaps(Video("/a/other", start_s=5, duration_s=10))


def test_files_are_in_natural_order_and_a_stored_run_keeps_its_own():
    names = ["z.wav", "été.wav", "A10.wav", "a2.wav"]
    assert visible(names) == ["a2.wav", "A10.wav", "été.wav", "z.wav"]
    assert visible(names, is_legacy=True) == ["a2.wav", "A10.wav", "z.wav", "été.wav"]
