"""Jobs on several hosts. The conformance suite has the rest, in its `hosts` world."""

import contextlib
import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import symwin
from harness.namespaces import NETWORKS, bytes_sent, ip, two_hosts
from harness.rank import meet_on_host
from harness.reference import DTYPES, FLOATS, OPS, assert_same_bits, reduce, sample
from harness.workers import Workers
from harness.world import World

VARIABLES = {"SYMWIN_SECRET": "for this test", "SYMWIN_DEVICE": "cpu", "SYMWIN_LOG": "error"}


@pytest.fixture(scope="module")
def cluster():
    workers = Workers({"SYMWIN_LOG": "error", "OPENBLAS_NUM_THREADS": "1"})
    yield World(workers, "cpu", "hosts", real_gpu=False)
    workers.stop()


def check_reductions(r, dtypes, count, ops=OPS):
    for dtype in dtypes:
        period = [sample(rank, 1001, dtype) for rank in range(r.size)]
        for op in ops:
            got = r.comm.all_reduce(np.resize(period[r.rank], count), op=op)
            assert_same_bits(got, np.resize(reduce(period, op), count), f"{dtype} {op}")


@pytest.mark.parametrize("each", [2, 4])
def test_summing_within_hosts_first_keeps_the_bits_and_saves_the_network(cluster, each):
    cases, count = [(dtype, op) for dtype in DTYPES for op in [*OPS, "scaled"]], 20_001

    @cluster.ranks(2 * each, layout=[0] * each + [1] * each)
    def sent(r):
        check_reductions(r, ["bfloat16"], 1_100_000, ["sum"])
        counts = [r.comm.network_stats()["sent_bytes"]]
        for dtype, op in cases:
            if op == "scaled":
                data = [sample(rank, 1001, dtype) for rank in range(r.size)]
                scales = (2 + np.arange(r.size) % 5).astype(dtype)
                got = r.comm.all_reduce(np.resize(data[r.rank], count), scale=2 + r.rank % 5)
                assert_same_bits(got, np.resize(reduce(data, scales=scales), count), dtype)
            else:
                check_reductions(r, [dtype], count, [op])
            counts.append(r.comm.network_stats()["sent_bytes"])
        return np.diff(counts)

    for (dtype, op), total in zip(cases, sum(sent), strict=True):
        # In a hierarchical all-reduce on two hosts, each host sends the message once.
        width = np.dtype(dtype).itemsize
        is_wider = op == "avg" or (dtype in FLOATS and width < 4 and op not in ("min", "max"))
        documented = 1 if not is_wider else 1.5 if width > 1 else 2 if each == 2 else 2.5
        assert total / (2 * count * width) == pytest.approx(documented, rel=0.02), (dtype, op)


def test_two_ranks_keep_the_bits_in_whole_chunks_and_in_halves(cluster):
    @cluster.ranks(2)
    def _(r):
        for count in [1 << 17, (1 << 18) - 1, 1 << 18, 700_001, (1 << 20) + 1]:
            check_reductions(r, ["float32"], count, ["sum"])


def test_the_ranks_of_a_host_need_not_be_neighbours(cluster):
    @cluster.ranks(5, layout=[0, 1, 0, 0, 1])
    def mapped(r):
        check_reductions(r, ["float16"], 9001)
        with r.comm.split(r.rank % 2, -r.rank) as half:
            members = half.all_gather(np.int32([r.rank]), np.zeros(half.size, np.int32))
        assert members.tolist() == list(range(r.rank % 2, 5, 2))[::-1]
        return r.comm.mapped_ranks

    assert mapped == [[0], [1], [2, 3], [2, 3], [4]]


def test_more_ranks_than_a_host_holds_connect_only_where_they_must():
    size, job = 66, symwin.unique_id(interface="lo")
    values = [sample(rank, 7, "bfloat16") for rank in range(size)]

    def play(rank):
        with symwin.Comm(job, rank, size, device="cpu", timeout=120, host_timeout=120) as comm:
            assert_same_bits(comm.all_reduce(values[rank].copy(), op="avg"), reduce(values, "avg"))
            assert comm.broadcast(np.int32([rank]), 65) == 65
            return comm.network_stats()["connections"]

    with ThreadPoolExecutor(size) as pool:
        assert list(pool.map(play, range(size))) == [1, *[0] * 63, 1, 0]


def test_a_put_reaches_another_host_and_a_pointer_does_not(cluster):
    @cluster.ranks(2)
    def _(r):
        window, values = r.comm.window(3_000_000, "int32"), np.arange(3_000_000, dtype=np.int32)
        window.put(1 - r.rank, values + r.rank)
        r.comm.barrier()
        assert (np.from_dlpack(window.local) == values + 1 - r.rank).all()
        assert (window.get(1 - r.rank, values.copy()) == values + r.rank).all()
        with pytest.raises(symwin.Unsupported, match="host"):
            window.peer(1 - r.rank)


def test_a_message_outlives_a_sender_that_was_never_called(cluster, tmp_path):
    @cluster.ranks(4)
    def _(r):
        if r.rank == 1:
            r.comm.send(np.int32([7]), 3)
            r.comm.__exit__(Exception, None, None)
        meet_on_host(tmp_path, r, "sent")
        if r.rank == 3:
            time.sleep(0.2)
            assert r.comm.recv(np.int32([0]), 1) == 7
        meet_on_host(tmp_path, r, "received")
        r.comm.__exit__(Exception, None, None)


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.kills
def test_a_silent_host_is_lost_and_the_rest_go_on(cluster, victim, tmp_path):
    @cluster.ranks(3, layout=[0, 1, 2], host_timeout=3)
    def outcomes(r):
        pids = r.comm.all_gather(np.int64([os.getpid()]), np.zeros(3, np.int64))
        meet_on_host(tmp_path, r)
        if r.rank == victim:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(symwin.Error):
                r.comm.barrier()
            return None
        try:
            with pytest.raises(symwin.PeerLost) as caught:
                r.comm.barrier()
            assert caught.value.ranks == [victim]
            with r.comm.shrink() as smaller:
                return smaller.lost, smaller.all_reduce(np.ones(1)).item()
        finally:
            time.sleep(0.3)
            os.kill(pids[victim], signal.SIGCONT)

    assert [outcome for outcome in outcomes if outcome] == [([victim], 2)] * 2


@pytest.mark.kills
def test_a_rank_that_dies_in_a_ring_of_batches_is_named_by_all(cluster):
    @cluster.ranks(4, layout=[0, 0, 1, 1])
    def named(r):
        x, inbox = np.zeros((2, 4 << 20), np.uint8)
        with pytest.raises(symwin.PeerLost) as caught:
            for turn in itertools.count():
                if (r.rank, turn) == (2, 3):
                    threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGKILL)).start()
                with r.comm.batch():
                    r.comm.send(x, (r.rank + 1) % 4)
                    r.comm.recv(inbox, (r.rank - 1) % 4)
        return caught.value.ranks

    assert named == [[2], [2], -signal.SIGKILL, [2]]


@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.kills
def test_the_hub_can_be_excluded_while_it_lives(cluster, exits):
    @cluster.ranks(3, layout=[0, 1, 2])
    def outcomes(r):
        if r.rank == 0:
            with pytest.raises(symwin.Aborted, match="went on without rank 0"):
                r.comm.shrink()
            r.comm.__exit__(Exception, None, None)
            return os.kill(os.getpid(), signal.SIGKILL) if exits else None
        with r.comm.shrink(exclude=[0]) as smaller:
            return smaller.lost, smaller.all_reduce(np.ones(1)).item()

    assert outcomes[1:] == [([0], 2)] * 2


def lobby_of(job):
    return "127.0.0.1", int.from_bytes(job[56:58], "big")


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def test_errors_give_the_address_and_the_ranks_that_never_came():
    job = symwin.unique_id(interface="127.0.0.1")
    address = "{}:{}".format(*lobby_of(job))
    stranger = job[:64] + bytes(64)
    with pytest.raises(symwin.Timeout, match=f"trying {address}: .*the secret differs"):
        symwin.Comm(stranger, 0, 2, device="cpu", timeout=1)
    with pytest.raises(symwin.Timeout, match=f"at {address} for ranks 0, 2 to 99") as caught:
        symwin.Comm(job, 1, 100, device="cpu", timeout=1)
    assert caught.value.ranks == [0, *range(2, 100)]
    while is_listening(lobby_of(job)):
        time.sleep(0.05)
    with pytest.raises(symwin.Timeout, match=f"trying {address}: Connection refused"):
        symwin.Comm(job, 0, 100, device="cpu", timeout=0.2)
    with pytest.raises(symwin.InvalidArgument, match="1 to 1024 ranks, not 1025"):
        symwin.Comm(job, 0, 1025, device="cpu")
    with pytest.raises(symwin.InvalidArgument, match=r'no interface "nope0".* lo \(127.0.0.1\)'):
        symwin.unique_id(interface="nope0")


def test_strangers_cannot_stall_a_job_and_one_host_keeps_no_port():
    job = symwin.unique_id(interface="lo")
    with contextlib.ExitStack() as stack:
        for noise in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 10_000):
            stack.enter_context(socket.create_connection(lobby_of(job))).sendall(noise)
        handles = [symwin.Comm.begin(job, rank, 2, device="cpu", timeout=30) for rank in (0, 1)]
        assert [handle.wait().mapped_ranks for handle in handles] == [[0, 1]] * 2
    assert not is_listening(lobby_of(job))


def start(command, **variables):
    return subprocess.Popen(command, env=os.environ | VARIABLES | variables, stdout=-1, text=True)


@contextlib.contextmanager
def hold_a_port(address):
    """Also reserves the next four for the job. All are below those that connections are given."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        socket.create_server((address, 0), family=family).close()
    except OSError as error:
        pytest.skip(str(error))
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.socket(family)) for _ in range(5)]
            try:
                for offset, held in enumerate(sockets):
                    held.bind((address, port + offset))
                    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            except OSError:
                continue
            sockets[0].listen()
            yield sockets[0]
            return


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "[::1]"])
def test_ranks_meet_beside_the_port_that_torchrun_holds(address):
    program = "import symwin\nfor _ in 'ab':\n with symwin.init() as c: print(c.mapped_ranks)"
    with hold_a_port(address.strip("[]")) as held:
        job = {"MASTER_ADDR": address, "MASTER_PORT": str(held.getsockname()[1]), "WORLD_SIZE": "2"}
        ranks = [
            start([sys.executable, "-c", program], RANK=r, SYMWIN_HOST_ID=r, **job) for r in "01"
        ]
        assert [rank.communicate(timeout=60)[0] for rank in ranks] == ["[0]\n" * 2, "[1]\n" * 2]


def test_host_ids_part_the_ranks_of_a_launcher_on_one_machine():
    program = "import symwin\nwith symwin.init() as c: print(c.mapped_ranks, c.split(0).size)"
    job = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
    command = [sys.executable, "-c", program]
    ranks = [start(command, RANK=r, SYMWIN_HOST_ID=str(r == "2"), **job) for r in "012"]
    assert [rank.communicate(timeout=60)[0] for rank in ranks] == ["[0, 1] 3\n"] * 2 + ["[2] 3\n"]


SPLITS = """import resource, symwin, sys
resource.setrlimit(resource.RLIMIT_NOFILE, tuple(map(int, sys.argv[1:3])))
kept = [symwin.init(timeout=60)]
try:
    while len(kept) <= int(sys.argv[3]):
        kept.append(kept[0].split(0))
        kept[-1].barrier()
    print("all made")
except symwin.Native as error:
    print(error)
kept[0].barrier()
"""


@pytest.mark.parametrize(
    ("limits", "words"),
    [("1024 1024 67", "all made"), ("100 1024 10", "all made"), ("100 100 10", "ulimit -n")],
)
def test_splits_across_hosts_go_on_to_the_real_limit_on_open_files(limits, words):
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    command = [sys.executable, "-c", SPLITS, *limits.split()]
    for rank in [start(command, RANK=r, SYMWIN_HOST_ID=r, **job) for r in "01"]:
        assert words in rank.communicate(timeout=100)[0] and rank.returncode == 0


ATTEMPTS = """import os, symwin
for timeout in os.environ["TIMEOUTS"].split():
    try: symwin.init(timeout=float(timeout))
    except symwin.Error as error: print(type(error).__name__, error)
"""


def fail_to_meet(*variables):
    with hold_a_port("127.0.0.1") as held:
        job = {"SYMWIN_ROOT": f"127.0.0.1:{held.getsockname()[1] + 1}", "WORLD_SIZE": "2"}
        ranks = [start([sys.executable, "-c", ATTEMPTS], **job | own) for own in variables]
        return [rank.communicate(timeout=60)[0] for rank in ranks]


def test_the_root_can_try_again_at_once():
    (output,) = fail_to_meet({"RANK": "0", "TIMEOUTS": "0.2 0.2"})
    assert [line.split()[0] for line in output.splitlines()] == ["Timeout"] * 2


def test_a_wrong_secret_is_still_blamed_once_the_root_has_gone():
    stranger = {"RANK": "1", "TIMEOUTS": "4", "SYMWIN_SECRET": "another"}
    assert "secret differs" in fail_to_meet({"RANK": "0", "TIMEOUTS": "2"}, stranger)[1]


@pytest.mark.parametrize(("local_size", "has_port"), [("2", False), ("1", True)])
def test_an_id_of_the_nccl_abi_opens_its_port_at_once_only_for_a_job_on_several_hosts(
    local_size, has_port
):
    program = "import ctypes, sys; job = ctypes.create_string_buffer(128)\n"
    program += "print(ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(job), any(job.raw[56:58]))"
    library = os.path.join(os.path.dirname(symwin.__file__), "lib/libsymwin_nccl.so")
    job = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": local_size, "SYMWIN_SECRET": ""}
    with two_hosts(NETWORKS["IPv4"], settled=False) as (names, address):
        command = ["ip", "netns", "exec", names[1], sys.executable, "-c", program, library]
        rank = start(command, MASTER_ADDR=address, MASTER_PORT="7700", **job)
        assert rank.communicate(timeout=60)[0] == f"0 {has_port}\n"


ACROSS_A_CABLE = """
import numpy as np, symwin
with symwin.init(host_timeout=3) as comm:
    x = np.full(1 << 20, comm.rank, np.float32)
    print(f"{comm.all_reduce(x).min()} {comm.mapped_ranks}\\n", end="", flush=True)
    try:
        while True:
            comm.all_reduce(x, op="max")
    except symwin.PeerLost as error:
        assert not set(error.ranks) & set(comm.mapped_ranks), error
        with comm.shrink() as own:
            print(f"{own.lost} {own.all_reduce(np.ones(1))}\\n", end="")
"""


@pytest.mark.parametrize("network", NETWORKS.values(), ids=list(NETWORKS))
def test_two_hosts_work_until_their_cable_is_cut(network, tmp_path):
    with two_hosts(network, settled=False) as (names, address), contextlib.ExitStack() as stack:
        root, nodes = f"[{address}]:7700" if ":" in address else "first:7700", []
        for node, name in enumerate(names):
            # As on Debian, the first host takes its own name for the loopback.
            (tmp_path / name).write_text(f"{address if node else '127.0.1.1'} first\n")
            command = ["ip", "netns", "exec", name, "sh", "-c"]
            command += ['mount --bind "$0" /etc/hosts && exec "$@"', tmp_path / name]
            command += [sys.executable, "-m", "symwin", "run", "-n", "2", "--nodes", "2"]
            command += ["--node-rank", str(node), "--root", root, "--"]
            nodes.append(start([*command, sys.executable, "-c", ACROSS_A_CABLE]))
            stack.callback(nodes[-1].terminate)
        for node, mapped in zip(nodes, ["[0, 1]", "[2, 3]"], strict=True):
            assert [node.stdout.readline() for _ in "ab"] == [f"6.0 {mapped}\n"] * 2
        assert bytes_sent(names[0]) >= 4 << 20, "the data has not taken the cable"
        # Frames go to a card that is not there, so nobody is told of the cut.
        for name, other in zip(names, (2, 1), strict=True):
            peer = network.format(other).split("/")[0]
            ip(f"-n {name} neigh replace {peer} lladdr 02:00:00:00:00:09 dev cable nud permanent")
        for node, lost in zip(nodes, ["[2, 3]", "[0, 1]"], strict=True):
            assert (node.communicate(timeout=60)[0], node.returncode) == (f"{lost} [2.]\n" * 2, 0)


def test_an_interface_that_is_down_is_named():
    with two_hosts(NETWORKS["IPv4"], settled=False) as ((first, second), address):
        ip(f"-n {second} link set cable down")
        while b"state UP" in ip(f"-n {first} link show cable"):
            time.sleep(0.02)
        program = "import symwin; symwin.unique_id(interface='cable')"
        command = ["ip", "netns", "exec", first, sys.executable, "-c", program]
        said = subprocess.run(command, capture_output=True, text=True).stderr
    assert f"interface cable ({address}) is down" in said and "ip link set cable up" in said


@pytest.mark.parametrize("layout", [[0, 0], [0, 1]])
def test_closed_communicators_keep_no_file_open(cluster, layout):
    @cluster.ranks(2, layout=layout)
    def _(r):
        def count():
            return len(os.listdir("/proc/self/fd"))

        r.comm.barrier()
        kept, before, deadline = [], count(), time.monotonic() + 30
        for _ in range(5):
            kept.append(r.comm.split(0))
            kept[-1].close()
        while count() > before:
            assert time.monotonic() < deadline
            time.sleep(0.05)
