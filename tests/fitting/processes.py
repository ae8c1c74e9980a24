import time

import psutil


def lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def survivors(family):
    """Wait for the processes to end, and list those that do not."""
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline and any(map(lives, family)):
        time.sleep(0.02)
    return list(filter(lives, family))
