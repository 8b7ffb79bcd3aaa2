"""The time and memory that `ddpsim advise` takes to search a 70B model's recipe for 64 GPUs, start-up included.

    python benchmarks/recipe_search.py [--global-batch N]

It exits with 1 above 20 s or 1 GB. It needs no GPU.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_3_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
MAX_S, MAX_BYTES = 20, 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--global-batch", default="1024")
    flags = ["--world-size", "64", "--seq", "4096", "--global-batch", parser.parse_args().global_batch]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3_70B))
        start_s = time.perf_counter()
        subprocess.run([sys.executable, "-m", "ddpsim", "advise", folder, "h100-cluster", *flags], check=True)
        wall_s = time.perf_counter() - start_s
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"\n{wall_s:.1f} s, {used.ru_utime + used.ru_stime:.1f} s of CPU, {peak_bytes / 1e6:.0f} MB")
    return int(wall_s > MAX_S or peak_bytes > MAX_BYTES)


if __name__ == "__main__":
    sys.exit(main())
