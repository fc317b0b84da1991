import os


def cores(threads: int | None) -> int:
    return threads or len(os.sched_getaffinity(0))
