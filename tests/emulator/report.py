"""`python -m tests.emulator.report OUTCOMES real|emulated` prints the end of `scripts/test-gpu`."""

import collections
import json
import sys
from pathlib import Path

EXPERIMENTS = "test_emulated_behaviour.py"

# A failure that begins with this says nothing about the behaviour.
NOT_TRIED = "The experiment did not finish"


def read(path):
    """Return the last entry for each test."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {entry["test"]: entry for entry in map(json.loads, lines)}


def behaviour_of(test):
    """Turn a test's name into a sentence, with the parameters that tell its cases apart."""
    name, _, parameters = test.partition("::test_")[2].rstrip("]").partition("[")
    cases = [each for each in parameters.split("-") if each not in ("nccl", "usual")]
    sentence = name.replace("_", " ")
    return f"{sentence} ({', '.join(cases)})" if cases else sentence


def verdict_of(entry, is_real):
    """Return what an experiment has shown, and a remark."""
    outcome = entry["outcome"]
    if outcome == "skipped":
        return "could not try", entry["text"]
    if outcome in ("unfinished", "error") or NOT_TRIED in entry.get("text", ""):
        return "could not try", "it did not finish"
    if outcome == "failed":
        return ("REFUTED" if is_real else "FAILED"), ""
    if "observed" not in entry:
        return ("confirmed" if is_real else "emulated"), ""
    answer = "yes" if entry["observed"] else "no"
    return (f"observed: {answer}" if is_real else f"emulated: {answer}"), ""


def lines_of_report(entries, is_real):
    yield f"{'Verdict':<15}Behaviour of the emulator"
    for test, entry in entries.items():
        if EXPERIMENTS in test:
            verdict, remark = verdict_of(entry, is_real)
            yield f"{verdict:<15}{behaviour_of(test)}" + (f": {remark}" if remark else "")

    others = [entry for test, entry in entries.items() if EXPERIMENTS not in test]
    counts = collections.Counter(
        f"skipped ({entry['text']})" if entry["outcome"] == "skipped" else entry["outcome"]
        for entry in others
    )
    yield ""
    yield f"The other {len(others)} gpu tests:"
    for outcome, count in counts.most_common():
        yield f"{count:>5} {outcome}"
    for entry in others:
        if entry["outcome"] in ("failed", "error"):
            yield f"FAILED {entry['test']}"

    yield ""
    if is_real:
        yield "'observed' answers a question on which the emulator only guesses."
        yield "Ranks that share a card talk over sockets, so other transports may answer otherwise."
    else:
        yield "THERE IS NO GPU HERE. All of this ran on the emulator, and it confirms nothing."


if __name__ == "__main__":
    print(*lines_of_report(read(Path(sys.argv[1])), sys.argv[2] == "real"), sep="\n")
