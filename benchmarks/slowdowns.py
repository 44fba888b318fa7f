"""Plants each cause of a slow run in real runs, and counts how often the finding names it.

Usage: python benchmarks/slowdowns.py [--trials N] [SCENE ...]

The scenes are in benchmarks/planted.py. Two of them plant nothing, and have to raise nothing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import planted


def trial(name: str, seed: int) -> dict:
    ranks = planted.SCENES[name].ranks
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    command = [sys.executable, *launcher, planted.__file__, name, str(seed)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if done.returncode:
        sys.exit(f"{name} failed with the seed {seed}:\n{done.stderr}")
    return json.loads(done.stdout)


def is_right(scene: type[planted.Scene], seen: dict) -> bool:
    if not scene.kind:
        return not seen
    return "early" not in seen and scene.words in seen.get(scene.kind, {}).get("message", "")


def score(name: str, trials: int) -> bool:
    scene = planted.SCENES[name]
    with ThreadPoolExecutor(scene.at_once) as pool:
        results = list(pool.map(partial(trial, name), range(trials)))
    right = [seen for seen in results if is_right(scene, seen)]
    print(f"{name}: {'right' if scene.kind else 'quiet'} in {len(right)} of {trials}")
    if scene.kind and right:
        delay = statistics.median(seen[scene.kind]["after_seconds"] for seen in right)
        print(f"  after a median of {delay:.0f} s, such as: {right[0][scene.kind]['message']}")
    for seed, seen in enumerate(results):
        if not is_right(scene, seen):
            print(f"  wrong with the seed {seed}: {seen}")
    sys.stdout.flush()
    return len(right) >= (0.9 if scene.kind else 1) * trials


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("scenes", nargs="*", metavar="SCENE")
    options = parser.parse_args()
    if unknown := set(options.scenes) - set(planted.SCENES):
        parser.error(f"no such scene: {', '.join(unknown)}. There are {', '.join(planted.SCENES)}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as os.environ["TRAINMON_DIR"]:
        passed = [score(name, options.trials) for name in options.scenes or planted.SCENES]
    sys.exit(not all(passed))
