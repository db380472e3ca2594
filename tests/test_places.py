import huggingface_hub
import pytest

from nbmem import InputError, places, questions

pytest_plugins = ["tests.services"]


def test_a_colab_secret_is_seen_when_it_is_added_changed_or_granted_late(colab):
    assert places.hub_token() is None and "HF_TOKEN" not in questions.child_environment()
    colab.secrets["HF_TOKEN"] = "hf_read\n"
    colab.grants_access = False
    assert places.hub_token() is None
    colab.grants_access = True
    assert huggingface_hub.get_token() is None  # It keeps its first answer.
    assert places.hub_token() == questions.child_environment()["HF_TOKEN"] == "hf_read"
    colab.secrets["HF_TOKEN"] = "hf_write"
    assert places.hub_token() == "hf_write"


def test_a_login_comes_before_a_secret(colab, tmp_path, monkeypatch):
    colab.secrets["HF_TOKEN"] = "hf_secret"
    (tmp_path / "token").write_text("hf_file")
    assert places.hub_token() == "hf_file"
    monkeypatch.setenv("HF_TOKEN", "hf_variable")
    assert (places.hub_token(), colab.questions) == ("hf_variable", 0)


def test_kaggle_is_not_colab_and_has_secrets_of_its_own(kaggle):
    assert places.on_kaggle() and not places.on_colab() and places.hub_token() is None
    kaggle["HF_TOKEN"] = "hf_kaggle"
    assert places.hub_token() == questions.child_environment()["HF_TOKEN"] == "hf_kaggle"
    with pytest.raises(InputError, match="Only a Colab notebook"):
        places.mount_for(places.DRIVE / "MyDrive")


def test_a_plain_folder_is_not_taken_for_drive(colab):
    folder = places.DRIVE / "MyDrive/runs"
    folder.mkdir(parents=True)
    (folder / "mine.txt").write_text("kept")
    assert places.mounted_drives() == []
    with pytest.raises(InputError, match="not Google Drive but a plain folder"):
        places.mount_for(folder)
    with pytest.raises(InputError, match="nothing can be confirmed"):
        places.flush_drive()
    assert (folder / "mine.txt").read_text() == "kept"


def test_drive_is_mounted_for_a_path_or_a_link_there_and_a_flush_uploads(colab, tmp_path):
    places.mount_for(tmp_path, None, "whisper-tiny")
    assert places.mounted_drives() == []
    link = tmp_path / "runs"
    link.symlink_to(places.DRIVE / "MyDrive")
    colab.grants_access = False
    with pytest.raises(InputError, match=r"not mounted .*allow the access"):
        places.mount_for(link / "run")
    colab.grants_access = True
    places.mount_for(link / "run")
    assert places.mounted_drives() == [places.DRIVE] and places.is_on_drive(link / "run")
    (link / "run").write_text("bytes")
    places.flush_drive()
    assert (colab.cloud / "MyDrive/run").read_text() == "bytes" and places.mounted_drives() == []
