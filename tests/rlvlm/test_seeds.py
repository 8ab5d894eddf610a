from rlvlm.seeds import derive_seed
from rlvlm.trainer.sources.prompts import row_order


def test_no_two_requests_share_a_sample_seed():
    seeds = [derive_seed(run, step, row) for run in (0, 1) for step in range(9) for row in range(9)]
    assert len({seed + sample for seed in seeds for sample in range(64)}) == 64 * len(seeds)
    assert max(seeds) < 2**62


def test_each_epoch_takes_every_row_once_in_a_new_order():
    order = list(row_order(20, 2, seed=0))
    first, second = ([row for epoch, row in order if epoch == wanted] for wanted in (0, 1))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert order == list(row_order(20, 2, seed=0)) != list(row_order(20, 2, seed=1))
    assert list(row_order(3, 1, seed=None)) == [(0, 0), (0, 1), (0, 2)]
