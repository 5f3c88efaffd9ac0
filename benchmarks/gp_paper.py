"""Rebuild the 30 log marginal likelihoods in tables 3.1 to 3.5 of Oloyede (2018), and list the misses."""

import pandas as pd
from gp_data import oloyede
from sklearn.model_selection import train_test_split

import driftbayes as db

PUBLISHED = pd.DataFrame(
    {
        "GPML": [-18.463, -37.292, -68.243, -125.489, -306.332, -603.144],
        "learned": [-17.421, -35.955, -66.055, -122.723, -300.305, -583.579],
        "K1": [-18.359, -37.265, -68.224, -125.406, -306.190, -603.933],
        "K3": [-13.873, -29.853, -55.483, -110.655, -274.736, -544.358],
        "K4": [-13.864, -29.808, -55.457, -110.915, -277.287, -554.573],
    },
    index=[26, 54, 100, 200, 500, 1000],
)
PROTOCOL = {"inference": "laplace", "multi_class": "one_vs_rest", "learn_kernel": False, "standardize": False}

if __name__ == "__main__":
    ours = pd.DataFrame(index=PUBLISHED.index, columns=PUBLISHED.columns, dtype=float)
    for n_rows in PUBLISHED.index:
        X, _, y, _ = train_test_split(*oloyede(n_rows, seed=123)[:2], test_size=0.2, random_state=1)
        for kernel in PUBLISHED.columns:
            ours.loc[n_rows, kernel] = db.GPClassifier(kernel, **PROTOCOL).fit(X, y).log_marginal_likelihood_
    both = pd.DataFrame({"published": PUBLISHED.stack(), "ours": ours.stack()})
    close = (both["published"] - both["ours"]).abs() <= 0.01
    print(
        ours.round(3), f"{close.sum()} of {len(close)} within 0.01. Misses:", both[~close].round(3), sep="\n"
    )
