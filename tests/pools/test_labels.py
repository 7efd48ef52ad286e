"""The labels of `acquire` reach the sandbox's events."""

import anyruntime as ar

from ..support.waiting import until


async def test_they_are_on_every_event_up_to_the_last_and_only_of_that_sandbox(site):
    labels, labelled, plain = {"run": "8", " task ": "17"}, [], []
    async with ar.Pool("plain", labels={"run": "7", "team": "a"}) as pool:
        async with pool.acquire(labels=labels) as rt:
            rt.on_event(labelled.append)
            labels["run"] = "changed afterwards"
            await rt.bind(cwd="/").run(["true"])
            await rt.write_text("file", "")
        await until(lambda: rt not in site.existing)
        async with pool.acquire() as rt:
            rt.on_event(plain.append)
    assert [event.kind for event in labelled] == ["run", "write_bytes", "end", "stop"]
    assert all(event.labels == {"run": "8", "task": "17", "team": "a"} for event in labelled)
    assert [event.labels for event in plain] == [{"run": "7", "team": "a"}] * 2


def test_in_the_blocking_api():
    events = []
    with ar.sync.Pool(size=0) as pool, pool.acquire(labels={"task": "17"}) as rt:
        rt.on_event(events.append)
        rt.run(["true"])
    assert [(event.kind, event.labels) for event in events] == [
        (kind, {"task": "17"}) for kind in ("run", "end", "stop")
    ]
