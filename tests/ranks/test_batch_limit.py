"""Where an evaluation's pass ends, with simulated ranks that take turns in any order."""

from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import HashStore

from trainmon.runtime.distributed.batch_limit import SharedBatchLimit


@given(
    lengths=st.lists(st.integers(0, 20), min_size=2, max_size=4),
    hurry_from=st.integers(0, 40),
    order=st.randoms(),
)
def test_a_pass_is_whole_on_every_rank_or_cut_on_every_rank(lengths, hurry_from, order):
    store, ranks = HashStore(), range(len(lengths))
    limits = [SharedBatchLimit(store, "pass", len(ranks)) for _ in ranks]
    done, is_whole, turns = [0 for _ in ranks], {}, 0
    while waiting := [rank for rank in ranks if rank not in is_whole]:
        rank, turns = order.choice(waiting), turns + 1
        if done[rank] == lengths[rank]:
            is_whole[rank] = limits[rank].finish()
        elif limits[rank].allows(done[rank], hurry=rank == 0 and turns > hurry_from):
            done[rank] += 1
        else:
            is_whole[rank] = False
    assert len(set(is_whole.values())) == 1
    end = max(lengths) if is_whole[0] else max(done)
    assert done == [min(length, end) for length in lengths]


def test_no_pass_is_cut_while_a_rank_that_could_not_be_unwound_is_outside_it():
    store = HashStore()
    first = SharedBatchLimit(store, "pass", quorum=2)
    assert all(first.allows(done, hurry=True) for done in range(100))
    SharedBatchLimit(store, "pass", quorum=2)
    assert not first.allows(10**9, hurry=True)
