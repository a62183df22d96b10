from autotune.cli.options import Imports, InputShapes, ModelDtype, Sources


def tasks(sources: Sources, imports: Imports = None, shapes: InputShapes = None, dtype: ModelDtype = None) -> None:
    """Print the distinct canonical workloads, one a line."""
    from autotune.cli.sources import read_tasks

    print(*read_tasks(sources, imports, shapes, dtype), sep="\n")
