"""Ours, the baselines and the floor, side by side at the papers' sizes. It needs the test requirements, and Linux.

    python -m bench.speed [--device auto] [--repeats 3] [--only WORD ...] [--output speed.json]

Weights are random and pictures are drawn, which changes no arithmetic; every caption runs to its full length. The floor
is the backbone alone, its input on the device: the fastest of ours and the library's, over chunk sizes on a CPU, and
compiled and graph-captured on a GPU. Contenders take turns, and each row first checks that ours gives stock's results.
"""

import argparse
import copy
import ctypes
import json
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

from caption import read_slides
from data.bags import PatchFiles, Plan, sample
from engine.devices import World, start_world
from engine.graphs import Replayed
from engine.update import Updater
from metrics.reward import Reward
from nets.convnet import fold_batch_norm
from nets.ensemble import Ensemble
from nets.layers import END
from nets.packed import pack_linears
from nets.pixels import augment
from nets.ptsn import PTSN, PTSNConfig
from nets.sgmt import SGMT, SGMTConfig

from .stock import Pictures, StockPTSN, StockSGMT, peer

Net = TypeVar("Net", bound=nn.Module)
Work = Callable[[], object]
Row = tuple[str, str, dict[str, Any]]  # title, unit, and for each contender its Work and how many units that does
POOL = 160


def resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def clock(work: Work, world: World) -> tuple[float, float]:
    """Seconds, and how many MB the work adds at its peak to the GPU's memory, or to the process's resident memory."""
    gpu = world.device.type == "cuda"
    peak = torch.cuda.max_memory_allocated if gpu else resident_peak
    if gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    Path("/proc/self/clear_refs").write_text("5")
    before, start = peak(), time.perf_counter()
    work()
    if gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start, (peak() - before) / 1e6


def for_inference(model: Net, world: World) -> Net:
    """A copy, prepared as caption.py prepares a checkpoint."""
    model = copy.deepcopy(model)
    fold_batch_norm(model)
    if world.plain_cpu:
        pack_linears(model)
    return model


def floor(nets: list[nn.Module], inputs: Tensor, world: World, backward: bool = False) -> Work:
    """The fastest way found to put the inputs through any of the backbones."""

    def run(net: Any, chunk: int, x: Tensor) -> None:
        for part in x.split(chunk):
            with torch.set_grad_enabled(backward), world.autocast():
                out = net(part)
            if backward:
                out.float().sum().backward()
        net.zero_grad()

    inputs, cpu = inputs.to(world.device, memory_format=torch.channels_last), world.device.type == "cpu"
    trial = inputs[: 2 if backward else 8] if cpu else inputs
    ready: list[Any] = [copy.deepcopy(net).to(memory_format=torch.channels_last).train(backward) for net in nets]  # type: ignore[call-overload]
    ready = ready if backward else [for_inference(net, world) for net in ready]
    ready = ready if cpu else [torch.compile(net, mode="reduce-overhead") for net in ready]
    chunks = [len(inputs)] if backward or not cpu else [2, 4, 8]
    options = [partial(run, net, chunk) for net in ready for chunk in chunks]
    best = min(options, key=lambda option: min(clock(partial(option, trial), world)[0] for _ in range(2 if cpu else 5)))
    return partial(best, inputs)


def stocks(work: Callable[[AbstractContextManager], object], count: int, world: World) -> dict[str, tuple[Work, int]]:
    """In fp32 and, where we use autocast, with it too."""
    plain: dict[str, tuple[Work, int]] = {"stock": (lambda: work(nullcontext()), count)}
    return plain | (
        {"stock, autocast": (lambda: work(world.autocast()), count)} if world.dtype != torch.float32 else {}
    )


def stock_trainer(
    model: nn.Module, loss: Callable[[], Tensor], world: World
) -> Callable[[AbstractContextManager], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)

    def step(precision: AbstractContextManager) -> None:
        with precision:
            value = loss()
        scaler.scale(value).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def trainer(model: nn.Module, loss: Callable[..., Tensor], world: World) -> Callable[..., object]:
    update = Updater(
        model, lambda *batch: {"loss": loss(*batch)}, [{"params": list(model.parameters()), "lr": 1e-7}], 1.0, world
    )
    return lambda *batch: update([(batch, 1.0)], 1.0)


def agree(ours: Tensor, stock: Tensor, world: World) -> None:
    tolerance = 1e-4 if world.device.type == "cpu" and world.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(ours.float().cpu(), stock.float().cpu(), rtol=tolerance, atol=tolerance)


def captions(count: int, words: int, lengths: tuple[int, int]) -> list[list[int]]:
    rng = np.random.default_rng(0)
    return [rng.integers(END + 1, words, rng.integers(*lengths)).tolist() for _ in range(count)]


def padded(rows: list[list[int]]) -> Tensor:
    return nn.utils.rnn.pad_sequence([torch.tensor([END, *row, END]) for row in rows], batch_first=True)


def sgmt_rows(folder: Path, world: World, compiled: bool) -> Iterator[Row]:
    rng, paths, device = np.random.default_rng(0), [str(folder / f"{i}.jpg") for i in range(265)], world.device
    for path in paths:
        Image.fromarray(rng.integers(120, 256, (75, 75, 3), np.uint8)).resize((300, 300)).save(path, quality=90)
    model = SGMT(SGMTConfig(words=400, subtypes=9))
    model.decoder.head.weight.data[END] = 0  # never the likeliest word, so captions run to their full length
    stock, model = StockSGMT(model).to(device).eval(), model.to(device).eval()
    folded, slides, workers = for_inference(model, world), *((32, 8) if device.type == "cuda" else (1, 0))

    def ours(patches: int, plan: Plan) -> list[Any]:
        return list(
            read_slides(folded, [PatchFiles(str(i), paths[:patches], 300) for i in range(slides)], plan, 0, world)
        )

    @torch.no_grad()
    def stock_captions(precision: AbstractContextManager, count: int = 64) -> Tensor:
        for patches in torch.utils.data.DataLoader(Pictures(paths[:count] * slides), count, num_workers=workers):
            with precision:
                memory = stock(patches[None].to(device))
                stock.decoder.search(memory, 1)
        return stock.head(memory[0, 0].float())

    agree(ours(4, Plan(4, views=1))[0].ballot.logits, stock_captions(nullcontext(), 4), world)
    pixels, one_vote = torch.randn(64, 3, 300, 300), (partial(ours, 64, Plan(64)), slides)
    with torch.no_grad():
        features, draws = torch.randn(4, 512, device=device), torch.arange(4, device=device)[None]
        memory = stock.encoder(torch.cat([stock.token[None], stock.project(features)])[None])
        tokens, scores = folded.search(folded.encode(features, draws)[0])
        agree(scores, stock.decoder.search(memory, 1)[1][0], world)
        assert tokens.size(1) == model.config.length
    contenders = {"ours": one_vote, **stocks(stock_captions, slides, world)}
    yield (
        "SGMT, files to caption, 64 patches, one vote",
        "slides",
        contenders | {"floor": (floor([model.backbone, stock.backbone], pixels, world), 1)},
    )
    yield (
        f"SGMT, ten votes from a pool of {POOL}, 265 patches",
        "slides",
        {"ours": (partial(ours, 265, Plan(64, 10, pool=POOL)), slides), "one vote": one_vote},
    )

    rows, subtypes, draws = padded(captions(2, 400, (30, 40))), torch.tensor([1, 2]), torch.arange(64).view(2, 32)
    bag, steps = PatchFiles("", paths, 300), 20 if device.type == "cuda" else 1
    step = trainer(model.train(), lambda x, views, *rest: model.loss(model.features(x, views), *rest), world)
    if compiled:
        model.backbone.compile()

    def load(seed: int) -> list[Tensor]:
        drawn = sample(bag, Plan(64), seed)
        return [torch.from_numpy(drawn.inputs), torch.from_numpy(drawn.views), draws, rows, subtypes]

    held, patches = load(0), pixels.view(2, 32, 3, 300, 300)
    stock_step = stock_trainer(
        stock.train(), lambda: stock.loss(*(x.to(device) for x in (patches, rows, subtypes))), world
    )
    contenders = {"ours": (lambda: [step(*batch) for batch in world.ahead(load, range(steps))], 2 * steps)}
    if device.type == "cuda":
        contenders["ours, from memory"] = lambda: [step(*held) for _ in range(steps)], 2 * steps
    yield "SGMT training, batch 2 x 32 patches", "slides", contenders | stocks(stock_step, 2, world)


def ptsn_rows(folder: Path, world: World, compiled: bool) -> Iterator[Row]:
    model, device = PTSN(PTSNConfig(words=10_201, length=20)), world.device
    model.set_prototypes([torch.randn(count, 512) / 512**0.5 for count in model.config.prototypes])
    stock, theirs, model = StockPTSN(model).to(device).eval(), peer(model).to(device), model.to(device).eval()
    photos = torch.randint(256, (50, 224, 224, 3), dtype=torch.uint8)
    floats = model.intake.normalise(photos.to(device)).contiguous().cpu()
    backbones, packed_model = [model.backbone, stock.backbone], for_inference(model, world)
    with world.autocast():
        ensemble = Ensemble([packed_model], 5)
    replayed = Replayed(lambda inputs: ensemble(inputs)[0])

    def ours(batch: int, run: Callable[[list[Tensor]], Tensor] = replayed.function) -> object:
        with world.autocast():
            return run([world.send(photos[:batch])]).tolist()

    @torch.no_grad()
    def stock_captions(batch: int, precision: AbstractContextManager) -> Tensor:
        with precision:
            return stock.decoder.search(stock(floats[:batch].to(device)), 5)[1]

    def generate(batch: int) -> object:
        options = {"decoder_start_token_id": END, "eos_token_id": END, "pad_token_id": 0, "use_cache": True}
        with world.autocast():
            return theirs.generate(
                floats[:batch].to(device), num_beams=5, min_new_tokens=20, max_new_tokens=20, **options
            )

    with torch.no_grad(), world.autocast():
        tokens, found = packed_model.search(packed_model.encode(photos[:1].to(device)), 5)
    assert tokens.size(2) == 20
    agree(found, stock_captions(1, nullcontext()), world)
    for batch in (1, 50) if device.type == "cuda" else (10,):
        contenders = {"ours": (partial(ours, batch), batch), **stocks(partial(stock_captions, batch), batch, world)}
        contenders |= {
            "peer": (partial(generate, batch), batch),
            "floor": (floor(backbones, floats[:batch], world), batch),
        }
        if device.type == "cuda":
            assert all(ours(batch, replayed) == ours(batch) for _ in range(4))
            contenders["ours, --graphs"] = partial(ours, batch, replayed), batch
        yield f"PTSN Swin-B, beam 5, 20 words, batch {batch}", "photos", contenders

    texts = captions(5000, 10_201, (8, 15))
    references = [texts[i : i + 5] for i in range(0, len(texts), 5)]
    packed = padded([[word for text in five for word in (*text, END)][:-1] for five in references[:10]])
    with torch.no_grad():
        wanted = stock.decoder.log_probs(padded(texts[:5]).to(device), stock(floats[:1].to(device)).expand(5, -1, -1))
        agree(model.cross_entropy(photos[:1].to(device), packed[:1].to(device)), -wanted.mean(), world)
    count = 50 if device.type == "cuda" else 10  # stock's activations for 50 would take some 12 GB
    change = transforms.RandAugment()

    def stock_photos(count: int) -> Tensor:
        changed = torch.stack([change(photo.permute(2, 0, 1)) for photo in photos[:count]])
        return transforms.functional.normalize(changed / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]).to(device)

    backward = floor(backbones, floats[:10], world, backward=True)
    if compiled:
        model.backbone.compile()
    step = trainer(model.train(), lambda x, rows: model.cross_entropy(augment(x), rows), world)
    stock_step = stock_trainer(
        stock.train(),
        lambda: -stock.decoder.log_probs(padded(texts[:count]).to(device), stock(stock_photos(count))).mean(),
        world,
    )
    contenders = {"ours": (partial(step, photos[:10], packed), 50), **stocks(stock_step, count, world)}
    yield "PTSN cross-entropy", "captions", contenders | ({"floor": (backward, 50)} if device.type == "cuda" else {})

    reward = Reward(references, END)

    def rewards(tokens: Tensor) -> Tensor:
        return torch.from_numpy(reward(range(10), tokens.numpy()))

    def stock_self_critical() -> Tensor:
        memory = stock(stock_photos(10))
        tokens = stock.decoder.eval().search(memory, 5)[0]
        torch.clear_autocast_cache()
        gain = rewards(tokens[:, 1:].reshape(10, 5, -1).cpu()).to(device)
        log_probs = stock.decoder.train().log_probs(tokens, memory.repeat_interleave(5, 0))
        return -((gain - gain.mean(1, keepdim=True)).flatten() * log_probs).mean()

    step = trainer(model, lambda x: model.self_critical(augment(x), rewards, 5)[0], world)
    contenders = {
        "ours": (partial(step, photos[:10]), 10),
        **stocks(stock_trainer(stock, stock_self_critical, world), 10, world),
    }
    samples = torch.randint(END + 1, 10_201, (10, 5, 20))
    yield (
        "PTSN self-critical",
        "photos",
        contenders | {"floor": (backward, 10), "reward alone": (partial(rewards, samples), 10)},
    )


def measure(row: Row, repeats: int, world: World) -> Iterator[dict[str, Any]]:
    title, unit, contenders = row
    warm_up = 3 if world.device.type == "cuda" else 0  # on a CPU the median drops a slow first run
    runs: list[dict[str, tuple[float, float]]] = [{} for _ in range(warm_up + repeats)]
    for run in runs:
        for name, (work, _) in contenders.items():
            if run is runs[0]:  # hand back freed memory, or the work would reuse it unseen
                ctypes.CDLL(None).malloc_trim(0)
            run[name] = clock(work, world)
    rates = {name: [count / run[name][0] for run in runs[warm_up:]] for name, (_, count) in contenders.items()}
    for name, values in rates.items():
        median = statistics.median(values)
        entry = {
            "work": title,
            "contender": name,
            "unit": f"{unit}/s",
            "median": median,
            "range": [min(values), max(values)],
        }
        yield entry | {
            "ours_over_this": statistics.median(rates["ours"]) / median,
            "peak_mb": max(run[name][1] for run in runs),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="as the training scripts' flag")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="rows whose title holds one of these")
    parser.add_argument("--output", type=Path, help="also write the results here as JSON")
    args, results = parser.parse_args(), []
    with start_world(args.device) as world, tempfile.TemporaryDirectory() as folder:
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
        name = torch.cuda.get_device_name() if world.device.type == "cuda" else cpu[0]
        hardware = f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, {world}"
        print(
            f"{hardware}\n\n| Work | Contender | Median | Range | Our rate over it | Peak MB added |\n"
            + "|---" * 6
            + "|"
        )
        for rows in (sgmt_rows, ptsn_rows):
            torch.manual_seed(0)
            for row in rows(Path(folder), world, args.compile):
                for e in measure(row, args.repeats, world) if any(word in row[0] for word in args.only) else ():
                    results.append(e)
                    cells = (
                        e["work"],
                        e["contender"],
                        f"{e['median']:.3g} {e['unit']}",
                        "{:.3g} to {:.3g}".format(*e["range"]),
                    )
                    print("", *cells, f"{e['ours_over_this']:.3g}", f"{e['peak_mb']:.0f}", "", sep=" | ", flush=True)
    if args.output:
        args.output.write_text(
            json.dumps({"hardware": hardware, "repeats": args.repeats, "results": results}, indent=1)
        )


if __name__ == "__main__":
    main()
