"""Every collective through torch.distributed, in each form, against a plain reference."""

import functools
import pickle
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp as Op

import symwin
import symwin.torch


def sample(rank, count, dtype, device):
    numbers = (torch.arange(count) * (rank + 2) + rank) % 4
    return (numbers + 1j * rank if dtype.is_complex else numbers).to(dtype).to(device)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def call(collective, *arguments, later, **named):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        work = collective(*arguments, async_op=later, **named)
    if later:
        work.wait()


@pytest.mark.parametrize("later", [False, True], ids=["at once", "async"])
def test_moves(ranks, later):
    @ranks(3)
    def _(rank, size, device):
        for dtype in torch.float32, torch.bool, torch.int16, torch.complex64, torch.bfloat16:
            of, run = (
                functools.partial(sample, dtype=dtype, device=device),
                functools.partial(call, later=later),
            )
            x, everyones = of(rank, 6), [of(r, 6) for r in range(size)]
            mine = [part[2 * rank : 2 * rank + 2] for part in everyones]

            def blank(*counts, dtype=dtype):
                return [torch.zeros(count, dtype=dtype, device=device) for count in counts]

            run(dist.broadcast, y := x.clone().view(2, 3).T, 1)
            same(y, everyones[1].view(2, 3).T)
            run(dist.all_gather, outs := blank(6, 6, 6), x)
            same(outs, everyones)
            run(dist.all_gather, outs := blank(0, 1, 2), x[:rank])
            same(outs, [part[:r] for r, part in enumerate(everyones)])
            run(dist.all_gather_into_tensor, y := blank(18)[0], x)
            same(y, torch.cat(everyones))
            run(dist.all_gather_coalesced, outs := [blank(6, 2) for _ in range(size)], [x, x[:2]])
            same(outs, [[part, part[:2]] for part in everyones])
            run(dist.gather, x, outs := blank(6, 6, 6) if rank == 2 else None, 2)
            same(outs, everyones if rank == 2 else None)
            run(dist.scatter, y := blank(6)[0], everyones if rank == 1 else None, 1)
            same(y, x)
            run(dist.all_to_all_single, y := blank(6)[0], x)
            same(y, torch.cat(mine))
            rows = y = blank(6 * rank)[0].view(3 * rank, 2)
            run(dist.all_to_all_single, rows, x.view(3, 2), [rank] * 3, [0, 1, 2])
            same(y.flatten(), torch.cat([part.split([0, 2, 4])[rank] for part in everyones]))
            run(dist.all_to_all, outs := blank(*[rank + 1] * 3), list(x.split([1, 2, 3])))
            same(outs, [part.split([1, 2, 3])[rank] for part in everyones])
            run(dist.barrier)


@pytest.mark.parametrize("later", [False, True], ids=["at once", "async"])
def test_reductions(ranks, later):
    @ranks(3)
    def _(rank, size, device):
        def fold(function):
            return lambda parts: functools.reduce(function, parts)

        add, bitwise = fold(torch.add), [torch.int64, torch.int16, torch.bool]
        scaled = dist._make_nccl_premul_sum
        cases = [
            (Op.SUM, add, [torch.float32, torch.int16, torch.bool, torch.complex64]),
            (Op.PRODUCT, fold(torch.mul), [torch.float32, torch.bool]),
            (Op.MIN, fold(torch.minimum), [torch.float32, torch.bool]),
            (Op.MAX, fold(torch.maximum), [torch.int16, torch.bool]),
            (Op.AVG, lambda parts: (add(parts).double() / 3).float(), [torch.float32]),
            (Op.BAND, fold(torch.bitwise_and), bitwise),
            (Op.BOR, fold(torch.bitwise_or), bitwise),
            (Op.BXOR, fold(torch.bitwise_xor), bitwise),
            (scaled(0.5), lambda parts: add(parts) / 2, [torch.float32]),
            (scaled(torch.tensor([4.0], device=device)), lambda p: add(p) * 4, [torch.float32]),
        ]
        run = functools.partial(call, later=later)
        for op, reference, dtypes in cases:
            for dtype in dtypes:
                x = sample(rank, 6, dtype, device)
                total = reference([sample(r, 6, dtype, "cpu") for r in range(size)])
                run(dist.all_reduce, y := x.clone(), op)
                same(y, total)
                run(dist.all_reduce_coalesced, ys := [x.clone(), x[:1].clone()], op)
                same(ys, [total, total[:1]])
                run(dist.reduce, y := x.clone(), 1, op)
                same(y, total if rank == 1 else x)
                run(dist.reduce_scatter_tensor, y := x[:2].clone(), x, op)
                same(y, total.chunk(3)[rank])
                run(dist.reduce_scatter, y := x[:2].clone(), list(x.chunk(3)), op)
                same(y, total.chunk(3)[rank])
                run(dist.reduce_scatter, y := x[: rank + 1].clone(), list(x.split([1, 2, 3])), op)
                same(y, total.split([1, 2, 3])[rank])


def test_coalescing_objects_sparse_tensors_and_shorthands(ranks):
    @ranks(2)
    def _(rank, size, device):
        x, world = torch.full((4,), rank + 1.0, device=device), dist.group.WORLD
        for named in [{}, {"device": torch.device(device)}]:
            outs = [x.new_zeros(8), x.new_zeros(2)]
            with dist._coalescing_manager(async_ops=True, **named) as manager:
                dist.all_gather_into_tensor(outs[0], x)
                dist.all_gather_into_tensor(outs[1], x[:1])
            manager.wait()
            assert [out.tolist() for out in outs] == [[1] * 4 + [2] * 4, [1, 2]]
            with dist._coalescing_manager(**named):
                dist.reduce_scatter_tensor(outs[1], x)
            assert outs[1].tolist() == [3, 3]

        dist.all_gather_object(objects := [None, None], {"rank": "x" * rank})
        assert objects == [{"rank": ""}, {"rank": "x"}]
        dist.broadcast_object_list(objects := [rank, str(rank)], 1)
        dist.scatter_object_list(got := [None], objects, 0)
        dist.gather_object(got[0], gathered := [None, None] if rank else None, 1)
        assert gathered == ([1, "1"] if rank else None)

        sparse = torch.eye(3, device=device)[[0, rank + 1]].to_sparse(1)
        dist.all_reduce(sparse)
        assert sparse.to_dense().tolist() == [[2, 0, 0], [0, 1, 1]]

        parameter = torch.nn.Parameter(x.clone())
        world.allreduce(parameter).wait()
        world.broadcast(x, 1).wait()
        assert world.allreduce([x], Op.SUM).get_future().wait()[0].tolist() == [4] * 4
        assert parameter.tolist() == [3] * 4


def test_groups_and_communicators_from_them(ranks):
    @ranks(3)
    def _(rank, size, device):
        for backend in "symwin", "gloo":
            pair = dist.new_group([0, 2], backend=backend)
            if rank == 1:
                with pytest.raises(symwin.InvalidArgument, match="rank 1 is not a member"):
                    symwin.torch.comm_from_group(pair)
                continue
            x = torch.tensor([rank + 1.0], device=device)
            if backend == "symwin":
                dist.broadcast(x, 2, pair)
            for _ in range(2):
                with symwin.torch.comm_from_group(pair, device=device) as comm:
                    assert (comm.rank, comm.size) == (rank // 2, 2)
                    comm.all_reduce(x)
            assert x.item() == (12 if backend == "symwin" else 8)


def test_async_calls_do_not_wait_for_peers_and_may_cross_between_groups(ranks, tmp_path):
    @ranks(2)
    def _(rank, size, device):
        groups, xs = [dist.new_group(), dist.new_group()], torch.ones(2, 8, device=device)
        for group in groups:
            dist.all_reduce(xs[0], group=group, async_op=True).wait()
        xs.fill_(1)
        dist.barrier()
        while rank == 1 and not (tmp_path / "returned").exists():
            time.sleep(0.01)
        order = [rank, 1 - rank]
        works = [dist.all_reduce(xs[i], group=groups[i], async_op=True) for i in order]
        assert rank or not works[0].is_completed()
        if device != "cpu":
            works[0].get_future().wait()
        (tmp_path / "returned").touch()
        assert all(work.wait() and work.is_success() for work in works)
        assert (xs == 2).all() and works[0].is_completed()


def test_a_callback_may_make_and_wait_for_a_collective(ranks):
    @ranks(2)
    def _(rank, size, device):
        def again(future):
            return dist.all_reduce(future.value()[0][:2], async_op=True).get_future().wait()[0]

        xs, futures = torch.ones(6, 3, device=device), []
        for turn, x in enumerate(xs):
            work = dist.all_reduce(x, async_op=True)
            if (turn + rank) % 3 == 0:
                work.wait()
            futures.append(work.get_future().then(again))
        assert [future.wait().tolist() for future in futures] == [[4, 4]] * 6


@pytest.mark.parametrize("later", [False, True], ids=["at once", "async"])
def test_bad_arguments_are_refused_by_the_call_and_the_group_goes_on(ranks, later):
    @ranks(2)
    def _(rank, size, device):
        x, world = torch.ones(4, device=device), dist.group.WORLD
        for text, collective, *arguments in [
            ("no band of float32", dist.all_reduce, x, Op.BAND),
            ("no avg of bool", dist.all_reduce, x.bool(), Op.AVG),
            ("list has 3 tensors, and there are 2", dist.all_gather, [x] * 3, x),
            ("input has 4 elements", dist.reduce_scatter_tensor, x[:3].clone(), x),
            ("add up to 3", dist.all_to_all_single, x.clone(), x, [2, 2], [1, 2]),
            ("7", dist.all_gather_into_tensor, x.new_empty(7), x),
            ("overlap", dist.all_to_all_single, x[1:3], x[:2]),
            ("root is 5", functools.partial(dist.broadcast, group_src=5), x),
            ("root is 5", functools.partial(dist.reduce, group_dst=5), x.short()),
        ]:
            with pytest.raises(symwin.InvalidArgument, match=text), warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                collective(*arguments, async_op=later)
        with pytest.raises(symwin.InvalidArgument, match="peer is 5"):
            dist.isend(x, group_dst=5)
        with pytest.raises(symwin.InvalidArgument, match="tensor 1 of the list has 2 elements"):
            world.allreduce([x, x[:2]])
        c10d = dist.distributed_c10d
        for text, method, options, *arguments in [
            ("only the root", world.gather, c10d.GatherOptions(), [[x, x]], [x]),
            ("only the root", world.scatter, c10d.ScatterOptions(), [x], [[x, x]]),
            ("root tensor is 1", world.reduce, c10d.ReduceOptions(), [x]),
        ]:
            options.rootRank, options.asyncOp = 1 - rank, later
            if hasattr(options, "rootTensor"):
                options.rootTensor = 1
            with pytest.raises(symwin.InvalidArgument, match=text):
                method(*arguments, options)
        dist.all_reduce(x)
        assert x.tolist() == [2] * 4


@pytest.mark.parametrize("later", [False, True], ids=["at once", "async"])
def test_coalesced_calls_read_their_inputs_before_they_write(ranks, later):
    @ranks(2)
    def _(rank, size, device):
        x, world = torch.ones(6, device=device), dist.group.WORLD
        call(dist.all_reduce_coalesced, [x, x], later=later)
        assert x.tolist() == [2] * 6
        call(dist.all_reduce_coalesced, [x[:4], x[2:], x[::2]], later=later)
        assert x.tolist() == [4] * 6

        x, y = torch.arange(4.0, device=device) + 10 * rank, torch.zeros(4, device=device)
        world.allgather_into_tensor_coalesced([x, y], [x[:2].clone(), x[2:]]).wait()
        assert (x.tolist(), y.tolist()) == ([0, 1, 10, 11], [2, 3, 12, 13])
        x, y = torch.ones(2, 4, device=device)
        world.reduce_scatter_tensor_coalesced([y[:2], x[:2]], [x, y]).wait()
        assert x.tolist() == y.tolist() == [2, 2, 1, 1]


def test_lists_of_several_tensors_give_what_gloo_gives(ranks):
    @ranks(2)
    def _(rank, size, device):
        def results(group, device):
            def inputs():
                return [torch.tensor([[1.0, 10 * rank + n]], device=device) for n in (1, 2, 3)]

            options = dist.distributed_c10d.BroadcastOptions()
            options.rootRank, options.rootTensor = 1, 2
            group.broadcast(copies := inputs(), options).wait()
            group.allreduce(sums := inputs()).wait()
            group.allreduce(largest := inputs(), Op.MAX).wait()
            work = group.allgather(everyones := [inputs() + inputs() for _ in "abc"], inputs())
            return copies, sums, largest, everyones, work.get_future().wait()

        same(results(dist.group.WORLD, device), results(dist.new_group(backend="gloo"), "cpu"))


def test_a_queued_call_reads_its_input_after_the_call_before_it(ranks):
    @ranks(2)
    def _(rank, size, device):
        x, out = torch.ones(2, 2, dtype=torch.int16, device=device)
        dist.all_reduce(out.clone())
        time.sleep(0.1 * rank)
        dist.all_reduce(x, async_op=True)
        dist.reduce_scatter(out[:1], list(x.split(1)), async_op=True).wait()
        assert out.tolist() == [4, 1]


@pytest.mark.parametrize("what", ["count", "future"])
def test_ranks_that_disagree_are_named(ranks, what):
    @ranks(3)
    def _(rank, size, device):
        x = torch.ones(4 + (rank == 2), dtype=torch.int64, device=device)
        with pytest.raises(dist.DistBackendError if what != "future" else RuntimeError) as caught:
            work = dist.all_reduce(x, async_op=what == "future")
            if work:
                work.get_future().wait()
            dist.barrier()
        assert "rank 2" in str(caught.value)
        if what != "future":
            assert isinstance(caught.value, symwin.Mismatch)
            assert pickle.loads(pickle.dumps(caught.value)).ranks == [2]


@pytest.mark.parametrize("other", ["BOR", "BXOR", "SUM"])
def test_ranks_that_differ_in_a_bitwise_operator_are_told_the_operators(ranks, other):
    @ranks(3)
    def _(rank, size, device):
        x = torch.ones(4, dtype=torch.int64, device=device)
        with pytest.raises(symwin.Mismatch, match=f"op=band.*rank 2.*op={other.lower()}") as caught:
            dist.all_reduce(x, getattr(Op, other) if rank == 2 else Op.BAND)
            dist.barrier()
        assert caught.value.ranks == [2] and "float8" not in str(caught.value)
