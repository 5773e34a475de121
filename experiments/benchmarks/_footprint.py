"""What this process and all that it has started hold now."""

import gc
import os
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

import psutil

_LOG_FLAG = "--log_dir="


def footprint(but: Collection[int] = ()) -> dict[str, int]:
    """Memory is private and resident, so the object store and mapped libraries are left out."""
    gc.collect()
    sys._clear_type_cache()  # It keeps a few thousand names, and takes long to fill.
    held = Counter(python_blocks=sys.getallocatedblocks(), log_bytes=0, log_files=0)
    driver, folders = psutil.Process(), set()
    for process in (driver, *driver.children(recursive=True)):
        with suppress(psutil.Error):
            if process.pid in but or not (words := process.cmdline()):
                continue
            part = "driver" if process is driver else "worker" if words[0].startswith("ray::") else "ray"
            memory, fds = process.memory_info(), process.num_fds()
            private = memory.rss - getattr(memory, "shared", 0)
            held.update(
                {f"{part}_bytes": private, f"{part}_fds": fds, "tree_bytes": private, "tree_fds": fds}
            )
            held.update(processes=1, threads=process.num_threads())
            folders |= {word.removeprefix(_LOG_FLAG) for word in words if word.startswith(_LOG_FLAG)}
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(OSError):
                    held.update(log_bytes=os.lstat(os.path.join(parent, name)).st_size, log_files=1)
    return dict(held)
