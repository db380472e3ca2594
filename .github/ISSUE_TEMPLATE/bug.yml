name: A run failed, or a forecast was wrong
description: Tell us what happened, with doctor's report on your GPU.
body:
  - type: textarea
    id: report
    attributes:
      label: Doctor's report
      description: >-
        On the same machine run `nbmem doctor --report doctor.json`, or `nbmem.doctor(report="doctor.json")` in a
        notebook. If one model fails, add `--models NAME`. Paste the tables that it prints, or drop the file here.
        Neither names a user, a host or a folder.
    validations:
      required: true
  - type: textarea
    id: happened
    attributes:
      label: What you did, and what happened
    validations:
      required: true
  - type: textarea
    id: run
    attributes:
      label: The run's recipe.yaml and worker.log
      description: These hold paths of yours, so look them over first.
