from autotune.cli.options import Sources


def tasks(sources: Sources) -> None:
    """Print the distinct canonical workloads, one a line."""
    from autotune.cli.sources import read_tasks

    print(*read_tasks(sources), sep="\n")
