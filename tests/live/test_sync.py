"""What strace sees: every acknowledgement comes after a sync of all that was written for it."""

import json
import re
import subprocess
import urllib.request

from peers.packages import program
from peers.server import Server


def test_a_sync_precedes_each_answer(copy, tmp_path):
    trace, requests = tmp_path / "trace", 30
    with Server(copy.cdc, "--db", str(copy.path), "--key", "t=id") as server:
        calls = "trace=fsync,fdatasync,write,writev,sendto,recvfrom,read"
        command = [program("strace"), "-f", "-y", "-e", calls, "-o", trace, "-p", str(server.process.pid)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
            assert "attached" in tracer.stderr.readline()
            for n in range(requests):
                # A keyed row may go by the journal. A keyless one, and a new column, go straight to the database.
                row = {"id": n, f"c{n // 10}": 1}
                body = json.dumps({"op": "c", "after": row, "source": {"table": "log" if n % 4 == 3 else "t"}})
                request = urllib.request.Request(
                    f"{server.url}/v1/cdc", body.encode(), {"Content-Type": "application/json"}
                )
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
            server.stop()

    steps = ""
    for line in trace.read_text().splitlines():
        steps += "P" if '"POST /v1/cdc' in line else "A" if '"HTTP/1.1 200' in line else ""
        steps += "S" if re.search(r"f(data)?sync.*= 0$", line) else ""
    assert len(re.findall("PS+A", steps)) == steps.count("A") == requests, steps
