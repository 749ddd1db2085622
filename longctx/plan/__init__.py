"""What a run will take. `costs` counts each phase's work at a `pace`, and `memory` its bytes.

`estimate` adds both up for `longctx plan` and for the start of a run, and `budget` turns `--minutes` into steps.
"""
