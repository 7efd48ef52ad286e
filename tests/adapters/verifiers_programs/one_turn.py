"""A harness that asks the model once from the sandbox, and runs the reply as a shell command."""

import os

import verifiers.v1 as vf
from sums import reaches_outside

__all__ = ["OneTurn"]

PROGRAM = """
import json, os, subprocess, sys, urllib.request
endpoint, model, prompt = sys.argv[1:]
body = json.dumps({"model": model, "messages": [{"role": "user", "content": prompt}]})
headers = {"Authorization": "Bearer " + os.environ["SECRET"], "Content-Type": "application/json"}
request = urllib.request.Request(endpoint + "/chat/completions", body.encode(), headers)
reply = json.load(urllib.request.urlopen(request))
subprocess.run(reply["choices"][0]["message"]["content"], shell=True, check=True)
"""


class OneTurn(vf.Harness[vf.HarnessConfig]):
    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        if "OUTSIDE" in os.environ:
            trace.info["open_for_agent"] = await reaches_outside(runtime)
        argv = ["python3", "-c", PROGRAM, endpoint, ctx.model, data.prompt_text]
        return await runtime.run(argv, {"SECRET": secret})
