from typing import Any

from autotune.cli.options import AsJson, Imports, InputShapes, ModelDtype, Sources, TargetName
from autotune.cli.output import print_rows


def sketches(
    sources: Sources,
    target: TargetName = None,
    imports: Imports = None,
    shapes: InputShapes = None,
    dtype: ModelDtype = None,
    as_json: AsJson = False,
) -> None:
    """Print each schedule, the rules behind it, its knobs and the size of its space."""
    import random

    from autotune.cli.sources import read_tasks
    from autotune.runtime.targets import describe, resolve
    from autotune.schedule.space import Space

    tasks, device = read_tasks(sources, imports, shapes, dtype), describe(resolve(target))
    rows: list[dict[str, Any]] = []
    for task in tasks:
        for schedule in Space(task, device).schedules:
            space = Space(task, device, [schedule.name])
            options: dict[str, set[Any]] = {}
            for candidate in space.sample(random.Random(0), 200):  # one knob's options can depend on another's value
                for name, own in candidate.options.items():
                    options.setdefault(name, set()).update((*own[:16], own[-1]))
            knobs = {name: sorted(own) for name, own in options.items()}
            about = {"workload": str(task), "device": device.name, "schedule": schedule.name}
            rows.append(about | {"rules": schedule.rules, "knobs": knobs, "configs": round(space.size(schedule))})
    if as_json:
        print_rows(rows, {}, as_json)
        return
    for row in rows:
        size = float(format(row["configs"], ".2g"))
        print(f"{row['schedule']}: about {size:,.0f} configs for {row['workload']} on {row['device']}")
        for step in row["rules"] or ["(a template)"]:
            print(f"  rule  {step}")
        for name, values in row["knobs"].items():
            print(f"  knob  {name}: {' '.join(map(str, values))}")
