import re
from pathlib import Path

import matplotlib.image
import pandas as pd


def test_the_demo_reports_what_it_wrote_and_its_next_command_repeats_it(run):
    said = run("demo --out here").stderr
    tracker, oracle, static = (float(figure) / 100 for figure in re.findall(r"([\d.]+)%", said))
    lines, truth = pd.read_csv("here/predictions.csv"), pd.read_csv("here/labelled.csv")
    assert abs((lines["predicted"] != truth["label"])[lines["step"] > 0].mean() - tracker) < 1e-4
    assert tracker < oracle + 0.01 < 0.3 < static
    assert matplotlib.image.imread("here/demo.png").std() > 0.05

    run(re.search("driftbayes (classify .*) --report", said)[1])
    assert Path("mine.csv").read_bytes() == Path("here/predictions.csv").read_bytes()
