"""A script that outlives a run killed with SIGKILL, to clear away its temporary folder and Ray's agents.

It waits for its input to close. After any other end, the run has cleaned up itself and kills this.
"""

import shutil
import sys
import time
from contextlib import suppress


def sweep(folder: str) -> None:
    import psutil

    for _ in range(3):  # Ray may still have been starting processes
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                words = process.cmdline()
                # Ray's processes name the run's private folder, or rename themselves and keep their logs open in it.
                renamed = bool(words) and words[0].startswith("ray::")
                paths = [file.path for file in process.open_files()] if renamed else words
                if any(f"{folder}/session_" in path for path in paths) and (
                    renamed or any("/ray/" in word for word in words)
                ):
                    process.kill()
        time.sleep(0.3)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    sweep(sys.argv[1])
