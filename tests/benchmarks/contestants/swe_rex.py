"""SWE-ReX's Docker deployment: an HTTP server in the container."""

import tempfile
from contextlib import asynccontextmanager

from swerex.deployment.docker import DockerDeployment
from swerex.runtime import abstract as rex

# Its upload beats its JSON for a large file, though the data must first be put on the disk.
UPLOAD_FROM = 1 << 20


class Sandbox:
    folder = "/tmp"

    def __init__(self, runtime):
        self._runtime = runtime

    async def run(self, argv):
        response = await self._runtime.execute(rex.Command(command=argv))
        return response.exit_code, response.stdout

    async def run_as(self, user, argv):
        # It has no users. Unlike su and runuser, setpriv spends no time on PAM.
        return await self.run(["setpriv", f"--reuid={user}", *argv])

    @asynccontextmanager
    async def session(self):
        async def run(script):
            action = rex.BashAction(command=script, check="silent")
            observation = await self._runtime.run_in_session(action)
            return observation.exit_code, observation.output

        await self._runtime.create_session(rex.CreateBashSessionRequest())
        yield run

    async def write(self, path, data):
        if len(data) < UPLOAD_FROM:
            await self._runtime.write_file(rex.WriteFileRequest(path=path, content=data.decode()))
            return
        with tempfile.NamedTemporaryFile() as file:
            file.write(data)
            file.flush()
            await self._runtime.upload(rex.UploadRequest(source_path=file.name, target_path=path))

    async def read(self, path):
        return (await self._runtime.read_file(rex.ReadFileRequest(path=path))).content


@asynccontextmanager
async def sandbox(image):
    # Should its server be missing, it would try to install one.
    deployment = DockerDeployment(image=image, pull="never", docker_args=["-e", "PIP_NO_INDEX=1"])
    try:
        await deployment.start()
        yield Sandbox(deployment.runtime)
    finally:
        await deployment.stop()
