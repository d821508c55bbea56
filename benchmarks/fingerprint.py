"""Time `fingerprint-marl` with the networks, batch and updates of the public MARLV2X.

Give a number of episodes, or it takes that code's 3000. The difference between a run of that length
and one of 4 episodes is the time without start-up and compilation.
"""

import sys
import tempfile

from timing import Timing, print_header, print_row, time_command

MIN_EPISODES = 4
PEER_OPTIONS = ("--set=train.batch_size=4000", "--set=train.double=false")


def train(episodes: int) -> Timing:
    with tempfile.TemporaryDirectory() as directory:
        options = ("--scenario=paper-liang", "--episodes", episodes, "--out", directory, "--quiet")
        return time_command("train", "fingerprint-marl", *options, *PEER_OPTIONS)


def main() -> None:
    episodes = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
    start, full = train(MIN_EPISODES), train(episodes)
    episode_s = (full.cpu_s - start.cpu_s) / (episodes - MIN_EPISODES)
    print_header("Episodes", "Wall (s)", "CPU (s)", "Peak (MB)", "Start-up (CPU s)", "CPU s each")
    print_row(episodes, *(f"{x:.0f}" for x in (*full[:3], start.cpu_s)), f"{episode_s:.3f}")


if __name__ == "__main__":
    main()
