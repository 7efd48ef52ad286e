"""What a simulated sandbox says in place of the backend's helper. It runs nothing."""

import re

_secrets = {}


def answer(sandbox, command, env):
    """Returns stdout, stderr and the exit code."""
    call = dict(re.findall(r"(\w+)=(\w*)", env.get("ANYRUNTIME_CALL", "")))
    if call.get("verb") == "install":
        _secrets[sandbox.id] = call["secret"]
    secret = _secrets[sandbox.id] if call.get("verb") == "look" else ""
    mark = b"\xf5" + (call.get("token", "") + secret).encode()
    subject = call.get("subject") or call.get("token")
    job = next((job for job in sandbox.jobs.values() if f"token={subject}" in job.command), None)
    header = {"survey": "0 0 bash4 tag", "install": "/var/lib"}.get(call.get("verb"), "")
    if call.get("verb") == "kill_command" and job and not job.done:
        job.exit_code, job.ends_at = 137, 0
    elif call.get("verb") == "look":
        ended = job and job.done and f"exited {getattr(job, 'exit_code', 0)}"
        header = ended or ("running" if job else "unlaunched")
    return b"%b%b\n%bok\n" % (mark, header.encode(), mark), b"%b\n%bok\n" % (mark, mark), 0
