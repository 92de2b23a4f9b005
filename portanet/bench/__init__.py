"""`portanet bench`: workloads, measured beside whichever rivals are installed.

`groups` says what to measure, in the terms of `rows`. The `harness` measures it in `workers`, each of which holds one
of the `frameworks`. `results` judges the targets, and `report` shows them.
"""

__all__: list[str] = []
