import asyncio
import logging
from contextlib import suppress

import pytest

import anyruntime as ar

from ..support.specs import on_every_backend
from ..support.waiting import growing_deadlines

SECRET = "s3cret-value"


@on_every_backend()
async def test_each_event_has_a_record_and_none_a_secret(spec, caplog):
    caplog.set_level(logging.DEBUG, "anyruntime")
    async with ar.create(spec, env={"KEY": SECRET}) as rt:
        await rt.shell(f"echo $KEY {SECRET}; exit 3", env={"OTHER": SECRET}, input=SECRET)
        with pytest.raises(ar.CommandTimeout):
            await rt.run(["sleep", "60"], timeout=0.1)
        await (await rt.start_job(["true"])).wait()
        async with await rt.spawn(["cat"]):
            pass
        async with await rt.session() as session:
            await session.run(f"export A={SECRET}")
        await asyncio.sleep(0)
    # If other tests run on the engine, a trial of isolation may start sandboxes of its own.
    records = [r for r in caplog.records if getattr(r, "sandbox_name", None) == rt.name]
    assert [(r.event, r.outcome, getattr(r, "exit_code", None)) for r in records] == [
        ("start", "ok", None),
        ("run", "ok", 3),
        ("run", "CommandTimeout", None),
        ("job", "ok", 0),
        ("spawn", "ok", 137),
        ("session", "ok", 0),
        ("end", "ok", None),
        ("stop", "ok", None),
    ]
    for record in records:
        assert (record.sandbox_id, record.backend) == (rt.id, spec.type)
        assert (rt.id in record.getMessage(), record.duration > 0) == (True, True)
    assert SECRET not in repr([vars(record) for record in caplog.records])


async def test_a_failed_start_and_an_expiry_say_so(caplog):
    caplog.set_level(logging.INFO, "anyruntime")
    with pytest.raises(ar.StartFailed):
        await ar.create(workdir="/dev/null/sub").start()
    for lifetime in growing_deadlines(0.1):  # One may pass before the start has returned.
        del caplog.records[2:]
        with suppress(ar.SandboxGone):
            async with ar.create(lifetime=lifetime) as rt:
                with pytest.raises(ar.SandboxGone):
                    await rt.run(["sleep", "60"])
            break
    assert [(r.event, getattr(r, "reason", r.outcome)) for r in caplog.records] == [
        ("start", "StartFailed"),
        ("stop", "ok"),
        ("start", "ok"),
        ("end", "lifetime"),
        ("stop", "ok"),
    ]
