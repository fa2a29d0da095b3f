"""Times models on one thread and on several, beside ONNX Runtime on as many.

    python benchmarks/threads.py SUITE BUNDLES [--threads 2] [--tokens 128] [--only NAME...]

SUITE holds mobilenet_v2.onnx and resnet18.onnx, and MiniLM comes from the Hugging Face hub. The
bundles are kept in BUNDLES and reused. The one-thread time is of a bundle without `--threads`.
"""

import argparse
from pathlib import Path

from huggingface_hub import hf_hub_download

import glowbridge
from glowbridge.pipeline.reverification import load_for_benchmark
from glowbridge.tools.bench.peers import BenchCase, onnx_runtime
from glowbridge.tools.bench.timers import median_seconds
from glowbridge.verify.inputs.sampler import Sampler
from glowbridge.verify.references.loading import open_for_timing

MODELS = ("mobilenet_v2", "resnet18", "minilm")


def bundle_of(name: str, suite: Path, bundles: Path, threads: int) -> Path:
    folder = bundles / f"{name}-{threads}"
    if not folder.exists():
        model, dims = suite / f"{name}.onnx", {}
        if name == "minilm":
            model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
            dims = {"batch_size": 1, "sequence_length": "1..256"}
        most = threads if threads > 1 else None
        glowbridge.compile(model, output=folder, name="net", dim=dims, threads=most)
    return folder


def milliseconds(folders: dict[int, Path], tokens: int) -> list[float]:
    """Return the bundle's time and then ONNX Runtime's, for each number of threads."""
    loaded = load_for_benchmark(folders[1])
    lengths = {length.name: tokens for length in loaded.network.lengths}
    inputs = next(iter(Sampler(loaded).at_lengths([lengths]))).arrays
    timers, results = [], set()
    for threads, folder in folders.items():
        bundle = glowbridge.load(folder, threads=threads)
        results.add(b"".join(output.tobytes() for output in bundle.run(inputs).values()))
        case = BenchCase(loaded, open_for_timing(loaded, threads), inputs, None, threads)
        timers += [bundle._time_calls, onnx_runtime.prepare(case).model]
    if len(results) > 1:
        raise SystemExit("the bundles give different bits")
    return [1e3 * seconds for seconds in median_seconds(timers, use_threads=True).values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", type=Path)
    parser.add_argument("bundles", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="MiniLM's length")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--build-only", action="store_true")
    given = parser.parse_args()
    many = given.threads
    print(
        f"| Model | 1 thread, ms | {many} threads | Gain | ONNX Runtime, 1 | {many} | Gain | Lead |"
    )
    print("| --- |" + " ---: |" * 7)
    for name in given.only:
        folders = {n: bundle_of(name, given.suite, given.bundles, n) for n in (1, many)}
        if given.build_only:
            continue
        own_one, peer_one, own, peer = milliseconds(folders, given.tokens)
        figures = own_one, own, own_one / own, peer_one, peer, peer_one / peer, peer / own
        print(f"| `{name}` | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
