"""The processes that train one model together, on torch's collectives. One process is a team of one.

Only `fit` forms a team. Outside it nothing is collective, so any process may evaluate or serve by itself.
"""

import atexit
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

PATIENCE = timedelta(hours=2)  # the others wait while the first process writes
TURNS = 25  # of a roll call, in a second


class Team:
    """`host` is a gloo group. What is on the CPU goes through it, so that no GPU is waited for."""

    def __init__(self, host: Any = None) -> None:
        self.host, self.joined = host, host is not None
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self.joined else (0, 1)
        self.share = 1.0  # of the batch, in the piece that this process is working on

    def lead[T](self, work: Callable[[], T]) -> T:
        """The first process does `work` alone. All get its result, or its error."""
        if not self.joined:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                with alone():
                    outcome[0] = work()
            except (ValueError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, self.host)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def everyones[T](self, value: T) -> list[T]:
        values = [value] * self.size
        if self.joined:
            dist.all_gather_object(values, value, self.host)
        return values

    def copy_(self, x: Tensor) -> None:
        """Gives all the first process's `x`."""
        if self.joined:
            buffer = x.detach().contiguous()  # NCCL rejects a non-contiguous tensor.
            dist.broadcast(buffer, 0, self._group(x))
            if not x.is_contiguous():
                x.detach().copy_(buffer)

    def sum_(self, x: Tensor) -> Tensor:
        if self.joined:
            dist.all_reduce(x, group=self._group(x))
        return x

    def gather(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Everyone's `x`, end to end. Passing their lengths saves a round."""
        if not self.joined:
            return x
        sizes = sizes or self.gather(torch.tensor([len(x)]), [1] * self.size).tolist()
        parts = x.new_empty(self.size, longest := max(sizes), *x.shape[1:])
        if len(x) < longest:
            x = torch.cat([x, x.new_zeros(longest - len(x), *x.shape[1:])])
        dist.all_gather(list(parts), x.contiguous(), self._group(x))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def share_out(self, work: Callable[[slice], Sequence[Tensor]], count: int) -> Sequence[Tensor]:
        """The tensors of `work(slice(0, count))`, for which each process works out some of the rows."""
        if count < self.size or not self.joined:
            return work(slice(0, count))
        cuts = [count * rank // self.size for rank in range(self.size + 1)]
        with alone():
            own = work(slice(cuts[self.rank], cuts[self.rank + 1]))
        return [self.gather(x) for x in own]

    def mean(self, x: Tensor) -> Tensor:
        """From each process's mean over its piece, the mean over them all. It is differentiable."""
        if not self.joined:
            return x
        weight = self.share + 1e-12  # with accumulation, all the pieces of a round may count for nothing
        sums = _Sum.apply(torch.cat([x.flatten().float(), x.new_ones(1).float()]) * weight, self)
        return (sums[:-1] / sums[-1].detach()).view_as(x)

    def once(self, ids: Tensor) -> Tensor:
        """A weight for each of a piece's `ids`, by which an id counts once, however often the team has it."""
        shares = torch.full_like(ids, self.share + 1e-12, dtype=torch.float64)
        every, order = self.gather(ids).sort()
        before = F.pad(self.gather(shares)[order].cumsum(0), (1, 0))
        held = before[torch.searchsorted(every, ids, right=True)] - before[torch.searchsorted(every, ids)]
        return (self.sum_(shares.new_full((), self.share)) / held).float()

    def _group(self, x: Tensor) -> Any:
        return self.host if x.is_cpu else None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, team: Team) -> Tensor:
        ctx.team = team
        return team.sum_(x.clone())

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        return ctx.team.sum_(dout.clone(memory_format=torch.contiguous_format)), None


_current: ContextVar[Team | None] = ContextVar("team", default=None)


def current() -> Team:
    return _current.get() or Team()


@contextmanager
def _working_as(team: Team) -> Iterator[Team]:
    token = _current.set(team)
    try:
        yield team
    finally:
        _current.reset(token)


def alone() -> AbstractContextManager[Team]:
    """Within it, `current()` is a team of one."""
    return _working_as(Team())


def together(device: torch.device) -> AbstractContextManager[Team]:
    """Within it, `current()` is the caller's process group, or else the processes that torchrun started."""
    if not (dist.is_available() and (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1)):
        return alone()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
        store = dist.PrefixStore(roll_call(store, rank, size), store)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
        atexit.register(_leave)
    processes = Team(_host_group(dist.group.WORLD))
    if device.type == "cuda" and "nccl" in dist.get_backend_config():
        check_distinct_gpus(processes.everyones(str(torch.cuda.get_device_properties(device).uuid)))
    return _working_as(processes)


def check_distinct_gpus(gpu_uuids: Sequence[str]) -> None:
    """Raises ValueError if two ranks have the same GPU, which NCCL does not allow."""
    for rank, gpu_uuid in enumerate(gpu_uuids):
        if (first_rank := gpu_uuids.index(gpu_uuid)) != rank:
            raise ValueError(
                f"ranks {first_rank} and {rank} use the same GPU, but NCCL requires one for each process;"
                " lower --nproc-per-node, or pass device='cpu' (--device cpu)"
            )


def roll_call(store: Any, rank: int, size: int) -> str:
    """Waits until all the processes are alive at one time. -> a name that only these know.

    torchrun's store outlives a restart, and with it the addresses of workers that died. Its count of restarts
    cannot tell them apart, for each node has its own.
    """
    me, places = uuid4().hex, [f"fastrec here {each}" for each in range(size)]
    for turn in range(int(PATIENCE.total_seconds() * TURNS)):
        if rank == 0 and turn % TURNS == 0:  # an answer counts for a second
            store.set("fastrec call", uuid4().hex)
        call = store.get("fastrec call").decode()
        store.set(places[rank], f"{call} {me}")
        if rank == 0 and store.check(places):
            answers = [answer.decode() for answer in store.multi_get(places)]
            if all(answer.startswith(call) for answer in answers):
                store.set("fastrec met", " ".join(answers))
        if store.check(["fastrec met"]) and me in (met := store.get("fastrec met").decode()):
            return met.split()[0]
        time.sleep(1 / TURNS)
    raise TimeoutError(f"not all of the {size} processes came to train within {PATIENCE}")


def _leave() -> None:
    """A gloo thread that frees its last tensors while Python shuts down aborts the process."""
    time.sleep(0.1)  # it needs the interpreter's lock for that
    _host_group.cache_clear()  # the threads end only with the last reference to their group
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _host_group(world: Any) -> Any:
    return dist.new_group(backend="gloo", timeout=PATIENCE)
