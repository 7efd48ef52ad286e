"""Background jobs. They exist only as commands that the SDK sends, and as files."""

import re

LAUNCH = re.compile(r"mkdir /tmp/job_(\w{8})\.launch \|\| ")
POLL = re.compile(r"grep -s \. /tmp/job_(\w{8})\.exit && ")
LOG = re.compile(r"/tmp/job_(\w{8})\.std(?:out|err)\.log")
_BODY = re.compile(r"2>&1; \((.*)\n\) > /tmp/job_", re.DOTALL)


class Job:
    def __init__(self, launch):
        self.command = _BODY.search(launch)[1].replace("'\"'\"'", "'")
