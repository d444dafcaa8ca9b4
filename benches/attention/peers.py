"""Other libraries' attention on the rows of `orihon bench attention`, with random normal inputs."""

import itertools
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

Work = Callable[[], object]
# A row's name, its work, which is good until the next is drawn, and the least ratio that is wanted.
Works = Iterator[tuple[str, Work, float]]

TOKENS, LENGTHS = 16384, (1024, 4096, 16384)
HEADS, KV_HEADS, PAGE = 32, 8, 16


def seconds(work: Work) -> float:
    """The median of CUDA-event timings, with the L2 cache flushed before each."""
    from triton.testing import do_bench

    return float(do_bench(work, warmup=20, rep=100, return_mode="median")) / 1e3


def graph_seconds(work: Work) -> float:
    """Replays the work as a CUDA graph, so that Python's launch cost stays out of short kernels."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return seconds(graph.replay)


def cpu_seconds() -> float:
    work = partial(attend, *torch.randn(3, 1, 8, 4096, 128), is_causal=True)
    return statistics.median(timeit.repeat(work, number=1, repeat=6)[1:])


def randn(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def starts(count: int, step: int) -> Tensor:
    return torch.arange(count + 1, device="cuda", dtype=torch.int32) * step


def tables(batch: int, pages: int, last: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's pages start, the shuffled pages, and `last` for each sequence."""
    shuffled = torch.randperm(batch * pages, device="cuda").int()
    lasts = torch.full((batch,), last, device="cuda", dtype=torch.int32)
    return starts(batch, pages), shuffled, lasts


def workspace() -> Tensor:
    return torch.zeros(512 << 20, device="cuda", dtype=torch.uint8)


def dense() -> Works:
    for size, causal, n in itertools.product((64, 128), (False, True), LENGTHS):
        inputs = [randn(TOKENS // n, n, 2048 // size, size).transpose(1, 2) for _ in range(3)]
        name = f"dense{' causal' if causal else ''} n={n} d={size}"
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            yield name, partial(attend, *inputs, is_causal=causal), 0.9


def backward(backend: SDPBackend) -> Works:
    for size, causal, n in itertools.product((64, 128), (False, True), LENGTHS[1:]):
        *inputs, gradient = (
            randn(TOKENS // n, n, 2048 // size, size).transpose(1, 2).requires_grad_()
            for _ in range(4)
        )
        with sdpa_kernel(backend):
            output = attend(inputs[0], inputs[1], inputs[2], is_causal=causal)
        work = partial(torch.autograd.grad, output, inputs, gradient.detach(), retain_graph=True)
        name = f"backward {'causal' if causal else 'full'} n={n} d={size}"
        yield name, work, 1.3 if backend == SDPBackend.FLASH_ATTENTION else 0


def paged() -> Works:
    import flashinfer

    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), backend="fa3")
    for n in LENGTHS:
        queries, cache = randn(TOKENS, HEADS, 128), randn(TOKENS // PAGE, 2, PAGE, KV_HEADS, 128)
        lists = starts(TOKENS // n, n), *tables(TOKENS // n, n // PAGE, PAGE)
        wrapper.plan(*lists, HEADS, KV_HEADS, 128, PAGE, causal=True, q_data_type=torch.bfloat16)
        yield f"paged causal n={n}", partial(wrapper.run, queries, cache), 1.05


def decode() -> Works:
    import flashinfer

    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace(), use_tensor_cores=True, backend="fa2"
    )
    for batch, n in ((1, 4096), (1, 32768), (16, 1024), (64, 4096), (256, 1024)):
        queries, cache = randn(batch, HEADS, 128), randn(batch * n // PAGE, 2, PAGE, KV_HEADS, 128)
        lists = tables(batch, n // PAGE, PAGE)
        wrapper.plan(*lists, HEADS, KV_HEADS, 128, PAGE, q_data_type=torch.bfloat16)
        least = 1.2 if batch < 64 else 1.0
        yield f"decode {batch}x{n}", partial(wrapper.run, queries, cache), least


def latent() -> Works:
    import flashinfer

    batch, n, page = 64, 4096, 64
    cache = [randn(batch * n // page, page, size) for size in (512, 64)]
    for heads in (16, 128):
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(), backend="fa3")
        queries = [randn(batch, heads, size) for size in (512, 64)]
        lists = starts(batch, 1), *tables(batch, n // page, n)
        wrapper.plan(*lists, heads, 512, 64, page, False, 192**-0.5, torch.bfloat16, torch.bfloat16)
        yield f"latent {batch}x{n} heads={heads}", partial(wrapper.run, *queries, *cache), 1.0


FLASHINFER = {"paged": paged, "decode": decode, "latent": latent}


def build(section: str) -> None:
    """FlashInfer compiles a module when it is first used, and keeps it on disk."""
    _, work, _ = next(FLASHINFER[section]())
    work()
    torch.cuda.synchronize()
