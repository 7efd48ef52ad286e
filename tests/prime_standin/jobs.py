"""Background jobs. They exist only as commands that the SDK sends, and as files."""

import re

LAUNCH = re.compile(r"mkdir /tmp/job_(\w{8})\.launch \|\| ")
POLL = re.compile(r"grep -s \. /tmp/job_(\w{8})\.exit && ")
LOG = re.compile(r"/tmp/job_(\w{8})\.std(?:out|err)\.log")
_BODY = re.compile(r"2>&1; \((.*)\n\) > /tmp/job_", re.DOTALL)


class Job:
    """`done` follows the clock, so it has a meaning only in a simulated sandbox."""

    def __init__(self, cloud, launch):
        self.command = _BODY.search(launch)[1].replace("'\"'\"'", "'")
        self.ends_at = cloud.now() + cloud.settings.job_seconds
        self._cloud = cloud

    @property
    def done(self):
        return self._cloud.now() >= self.ends_at
