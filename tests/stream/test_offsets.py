from hypothesis import given
from hypothesis import strategies as st

from rankstream.stream.kafka.offsets import OffsetLedger


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3)), max_size=30), st.randoms(use_true_random=False))
def test_the_safe_offset_follows_the_confirmed_prefix_of_each_partition(reads, generator):
    ledger, queue, positions = OffsetLedger(), [], {}
    for partition, gap in reads:
        positions[partition] = positions.get(partition, 0) + gap
        queue.append(ledger.open(partition, positions[partition]))
    confirmed, stored = [], {}
    for in_flight in generator.sample(queue, len(queue)):
        ledger.confirm(in_flight)
        confirmed.append(in_flight)
        stored |= ledger.take_safe()
        expected, blocked = {}, set()
        for read in queue:
            if read not in confirmed:
                blocked.add(read.partition)
            elif read.partition not in blocked:
                expected[read.partition] = read.offset + 1
        assert stored == expected
        assert ledger.wait(None, 0) == (not blocked)
    assert ledger.unconfirmed == 0


def test_a_late_confirmation_cannot_move_a_partition_that_came_back():
    ledger = OffsetLedger()
    stale = ledger.open(0, 7)
    ledger.forget([0])
    ledger.open(0, 5)
    ledger.confirm(stale)
    assert ledger.take_safe() == {}
