from autotune.cli.options import Imports, Sources


def tasks(sources: Sources, imports: Imports = None) -> None:
    """Print the distinct canonical workloads, one a line."""
    from autotune.cli.sources import read_tasks

    print(*read_tasks(sources, imports), sep="\n")
