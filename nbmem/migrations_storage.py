"""Reading what earlier releases stored about where a run's files are kept."""

from collections.abc import Mapping
from typing import Any


def storage_plan_fields(plan: Mapping[str, Any]) -> dict[str, bool]:
    """Return the fields of a `StoragePlan` from the contents of a plan.json of any release.

    Plans without a `storage` key have `gives_way`, which names what a short disk does without: the "download", the
    "older save" or the "model". In all three cases the older checkpoint is deleted before the export.
    """
    if "storage" in plan:
        return dict(plan["storage"])
    gives_way = plan.get("gives_way")
    return {
        "keeps_best": plan.get("keeps_best", False),
        "backs_up_deltas": plan.get("backs_up_deltas", False),
        "deletes_download": gives_way == "download",
        "prunes_before_export": gives_way is not None,
        "exports_model": gives_way != "model",
    }


def result_names_in_claim(claim: Mapping[str, Any]) -> list[str]:
    """Return the exported files that nbmem has written to a backup, from a backup.json of any release.

    Without a `results` key, all that is known are the files of the latest export, under `model`.
    """
    if "results" in claim:
        return list(claim["results"])
    return [f"model/{name}" for name in claim["model"]]
