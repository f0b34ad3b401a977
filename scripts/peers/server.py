"""`cdc serve` as a child process."""

import subprocess
import threading
from pathlib import Path
from types import TracebackType


class Server:
    def __init__(self, cdc: Path, *flags: str, port: int = 0) -> None:
        command = [str(cdc), "serve", "--listen", f"127.0.0.1:{port}", *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.log: list[str] = []
        assert self.process.stderr
        while not self.log or not self.log[-1].startswith("listening on "):
            self.log.append(self.process.stderr.readline())
            assert self.log[-1], "".join(self.log)
        self.port = int(self.log[-1].rsplit(":", 1)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True).start()

    def stop(self) -> None:
        self.process.terminate()
        assert self.process.wait() == 0, "".join(self.log)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.kill()
