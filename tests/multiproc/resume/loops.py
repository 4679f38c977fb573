"""Builds scripts around a `keep` loop, and checks that stops do not change their outcome."""

import textwrap


def script(setup, body, outcome, *, in_function=False, iterable="range(4)"):
    loop = f"for epoch in stage.lockstep({iterable}, keep=True):\n{textwrap.indent(body, '    ')}"
    inside = textwrap.indent(f"{setup}\n{loop}\nRESULT = [{outcome}]", "    ")
    seeds = "torch.manual_seed(0); random.seed(0); np.random.seed(0)\n"
    if not in_function:
        return f"{seeds}with pglife.stage('train', resume='run') as stage:\n{inside}"
    head = "@pglife.stage('train', resume='run')\ndef main():\n    stage = pglife.current()\n"
    return f"{seeds}{head}{inside}\n    return RESULT\nRESULT = main()"


def stop_twice(oracle, source, size=1, steps=(2, 3)):
    """Every piece of work is done once, and the outcome is that of a run with no stop."""
    runs = [oracle.run(source, size, stop_after=each) for each in steps]
    assert runs[0].error == "Stopped", runs[0]
    assert runs[-1].error in ("Stopped", ""), runs[-1]
    found, expected = oracle.compare(source, size)
    assert found.results == expected.results, found
    assert sum(each.work for each in [*runs, found]) == expected.work
