"""Many harnesses run on uvloop, whose readers and subprocesses differ from asyncio's."""

import pytest

from ..support.specs import BUBBLEWRAP, source_of


@pytest.mark.bubblewrap
async def test_the_probe_passes_on_uvloop(harness):
    program = harness(f"""
        import uvloop
        checks = uvloop.run(ar.testing.probe({source_of(BUBBLEWRAP)})).checks
        print([each for each in checks if each.status == "failed"])
        print(sum(each.status == "passed" for each in checks) > 50)
    """)
    assert (await program.line(), await program.line(), await program.wait()) == ("[]", "True", 0)
