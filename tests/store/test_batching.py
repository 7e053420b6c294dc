import asyncio
import sys
from itertools import count

from ledger.batching import GroupCommit
from ledger.errors import FileSystemStateError


class Doubler(GroupCommit):
    def _commit_batch(self, items):
        return [2 * item for item in items]


def drain_with_interrupt(line, step):
    """Interrupt at the given call, line or return of a batch. Say whether the batch took that many steps."""
    steps, before = count(), sys.gettrace()

    def trace(frame, event, _):
        if frame.f_code.co_name == "drain":
            return None
        if next(steps) == step:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        line.drain()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


async def test_every_waiter_gets_an_outcome_wherever_an_interrupt_lands():
    for step in count():
        line, future = Doubler(), asyncio.get_running_loop().create_future()
        tickets = [line.post(1), line.post(2, future), line.post(3)]
        was_interrupted = drain_with_interrupt(line, step)
        line.drain()
        assert all(ticket.done for ticket in tickets), step
        outcomes = [ticket.outcome for ticket in tickets]
        assert outcomes == [2, 4, 6] or all(isinstance(each, FileSystemStateError) for each in outcomes)
        assert await asyncio.wait_for(asyncio.gather(future, return_exceptions=True), 5) == [outcomes[1]]
        if not was_interrupted:
            break
    assert step > 10
