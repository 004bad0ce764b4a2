import asyncio
import os
import signal

import pytest

from tests.support.rig import COMMAND, Finished


class Running:
    def __init__(self, process):
        self.process = process
        self.seen = ""

    async def read_until(self, words):
        """Returns the line that holds them."""
        while line := (await asyncio.wait_for(self.process.stdout.readline(), 120)).decode():
            self.seen += line
            if words in line:
                return line
        raise AssertionError(f"no {words!r} in {self.seen} {await self.process.stderr.read()}")

    async def finish(self, number=None):
        if number:
            self.process.send_signal(number)
        out, err = await asyncio.wait_for(self.process.communicate(), 120)
        return Finished(self.process.returncode, self.seen + out.decode(), err.decode())


@pytest.fixture
async def launch(tmp_path):
    """Starts a command in the test's folder, where it finds the rig's configuration if there is one."""
    started = []

    async def start(*arguments, env=None, **streams):
        inherited = {name: value for name, value in os.environ.items() if name != "SENDLEDGER_CONFIG"}
        process = await asyncio.create_subprocess_exec(
            *COMMAND, *map(str, arguments), cwd=tmp_path, env=inherited | {"COLUMNS": "300"} | (env or {}),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
            **{"stdin": -1, "stdout": -1, "stderr": -1} | streams,
        )  # fmt: skip
        started.append(process)
        return Running(process)

    yield start
    for process in started:
        if process.returncode is None:
            process.terminate()
            await process.wait()


@pytest.fixture
def run(launch):
    async def to_the_end(*arguments, **options):
        return await (await launch(*arguments, **options)).finish()

    return to_the_end
