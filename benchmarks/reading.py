"""Time the reading and tokenizing of 100,000 and 1,000,000 short rows, each in a process of its own.

python benchmarks/reading.py [--stage sft|reward|ppo]
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ppo_lightning.config.stages import STAGE_CONFIGS


def measure(stage: str, rows: int) -> dict[str, object]:
    from ppo_lightning import DataModule

    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "rows.jsonl")).open("w") as file:
            for n in range(rows):
                row = {"prompt": f"Review {n} says that the film was", "completion": " rather good.", "score": n % 5}
                file.write(json.dumps(row) + "\n")
        data, start = DataModule(STAGE_CONFIGS[stage](data={"train": str(path)})), time.perf_counter()
        data.setup("fit")
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return {
        "stage": stage,
        "rows": len(data.split.train) + len(data.split.val),
        "seconds": round(seconds, 1),
        "peak_mib": peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", choices=STAGE_CONFIGS, default="sft")
    stage = parser.parse_args().stage
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for result in pool.map(measure, [stage] * 2, [100_000, 1_000_000]):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
