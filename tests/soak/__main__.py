"""Long runs that look for rare faults and slow leaks. In the environment of scripts/test:

cd tests
python -m soak mixed --minutes 10 -n 8
symwin run -n 1 --mps -- python -m soak mixed --minutes 3 -n 4 --device cuda:0
python -m soak kills --rounds 200
"""

import argparse

from soak import kills, mixed

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("kind", choices=["mixed", "kills"])
parser.add_argument("-n", "--ranks", type=int, default=4)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--minutes", type=float, default=10, help="of `mixed`")
parser.add_argument("--device", default="cpu", help="of `mixed`")
parser.add_argument("--rounds", type=int, default=200, help="of `kills`")
parser.add_argument("--hosts", type=int, default=1, help="that the ranks pose as")
options = parser.parse_args()
if options.kind == "mixed":
    seconds = 60 * options.minutes
    steps, leaks = mixed.run(options.ranks, options.hosts, options.device, seconds, options.seed)
    print(f"{steps[0]} steps on each of {len(steps)} ranks were exact")
else:
    times, leaks = kills.run(options.ranks, options.hosts, options.rounds, options.seed)
    print(f"{len(times)} rounds recovered with exact results, the slowest in {max(times):.2f} s")
if leaks:
    raise SystemExit(f"left behind: {', '.join(leaks)}")
print("nothing was left behind")
