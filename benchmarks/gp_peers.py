"""GPClassifier beside its peers: held-out accuracy and log-loss, and the time and memory of a fit.

Each method meets each problem in a fresh process on one thread. Fits are timed in CPU seconds, after a
start-up fit on 30 rows. One that reaches ``--cap`` is stopped, so its time and memory are lower bounds.
GPyTorch lives in an environment of its own::

    python -m venv peers && peers/bin/pip install torch gpytorch scikit-learn
    python benchmarks/gp_peers.py iris wine --methods default gpytorch --gpytorch peers/bin/python
"""

import argparse
import json
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
from gp_data import NAMES, load
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

METHODS = ("default", "oracle", "sklearn", "sklearn-ard", "gpytorch", "l1", "boosting")


class VariationalGP:
    """GPyTorch's sparse variational GP with a softmax likelihood and one ARD kernel, trained by Adam."""

    def __init__(self):
        import gpytorch
        import torch

        self.gpytorch, self.torch = gpytorch, torch

    def fit(self, X, y):
        gpytorch, torch = self.gpytorch, self.torch
        torch.manual_seed(0)
        self.scaler, self.classes_ = StandardScaler().fit(X), np.unique(y)
        X, y = torch.tensor(self.scaler.transform(X)).float(), torch.tensor(np.searchsorted(self.classes_, y))
        n_classes, points = len(self.classes_), X[torch.randperm(len(X))[:128]]

        class Model(gpytorch.models.ApproximateGP):
            def __init__(self):
                variational = gpytorch.variational
                posterior = variational.CholeskyVariationalDistribution(len(points), torch.Size([n_classes]))
                strategy = variational.VariationalStrategy(
                    self, points, posterior, learn_inducing_locations=False
                )
                super().__init__(variational.IndependentMultitaskVariationalStrategy(strategy, n_classes))
                self.kernel = gpytorch.kernels.ScaleKernel(
                    gpytorch.kernels.RBFKernel(ard_num_dims=X.shape[1])
                )
                self.kernel.base_kernel.lengthscale, self.kernel.outputscale = X.shape[1] ** 0.5, 9.0

            def forward(self, x):
                return gpytorch.distributions.MultivariateNormal(torch.zeros(x.shape[:-1]), self.kernel(x))

        self.model = Model()
        self.likelihood = gpytorch.likelihoods.SoftmaxLikelihood(num_classes=n_classes, mixing_weights=False)
        bound = gpytorch.mlls.VariationalELBO(self.likelihood, self.model, len(X))
        optimiser = torch.optim.Adam(self.model.parameters(), lr=0.05)
        for _ in range(400):
            rows = torch.randperm(len(X))[:256]
            optimiser.zero_grad()
            (-bound(self.model(X[rows]), y[rows])).backward()
            optimiser.step()
        return self

    def predict_proba(self, X):
        self.model.eval()
        with self.torch.no_grad():
            latent = self.model(self.torch.tensor(self.scaler.transform(X)).float())
            draws = latent.mean + latent.stddev * self.torch.randn(500, *latent.mean.shape)
        return draws.double().softmax(dim=-1).mean(dim=0).numpy()


def build(method, n_features):
    if method in ("default", "oracle"):
        import driftbayes

        return driftbayes.GPClassifier(random_state=0)
    if method == "gpytorch":
        return VariationalGP()
    if method == "boosting":
        return HistGradientBoostingClassifier(random_state=0)
    if method == "l1":
        lasso = LogisticRegression(l1_ratio=1, solver="saga", tol=1e-2, max_iter=300, random_state=0)
        search = GridSearchCV(lasso, {"C": [0.03, 0.1, 0.3, 1, 10]}, cv=3, scoring="neg_log_loss")
        return make_pipeline(StandardScaler(), search)
    # From its default length scale of 1, scikit-learn's optimiser finds no gradient on wide data.
    length = np.full(n_features, n_features**0.5) if method == "sklearn-ard" else n_features**0.5
    return make_pipeline(StandardScaler(), GaussianProcessClassifier(1.0 * RBF(length), random_state=0))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(problem, method, seeds, folder, cap):
    def stop(*_):
        raise TimeoutError

    began = time.process_time()
    if method != "gpytorch":  # whose fixed number of steps would make a small fit as slow as a real one
        build(method, 2).fit(np.random.default_rng(0).normal(size=(30, 2)), np.arange(30) % 3)
    warm_up = time.process_time() - began
    splits = [load(problem, seed, folder, relevant_only=method == "oracle") for seed in seeds]
    signal.signal(signal.SIGPROF, stop)
    loaded, accuracies, losses, seconds = peak_megabytes(), [], [], []
    for X, queries, y, truth in splits:
        classifier, began = build(method, X.shape[1]), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, cap)
        try:
            classifier.fit(X, y)
        except TimeoutError:
            classifier = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        seconds.append(time.process_time() - began)
        peak = peak_megabytes()
        if classifier is not None:
            probabilities = classifier.predict_proba(queries)
            accuracies.append(float(np.mean(classifier.classes_[probabilities.argmax(axis=1)] == truth)))
            losses.append(log_loss(truth, probabilities))
    scores = "stopped"
    if len(accuracies) == len(seeds):
        scores = f"accuracy {np.mean(accuracies):.3f}  log-loss {np.mean(losses):.3f}"
    print(
        f"{problem:10}{method:12}{scores}  slowest {max(seconds):.1f} s  memory +{peak - loaded:.0f} MB, "
        f"{peak:.0f} MB in all  start-up {warm_up:.1f} s  by seed {np.round(accuracies, 3).tolist()}"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("problems", nargs="+", choices=NAMES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["default", "l1", "boosting"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--data", help="the folder that holds khan/")
    parser.add_argument("--cap", type=float, default=150, help="CPU seconds for one fit")
    parser.add_argument("--gpytorch", default=sys.executable, help="a Python that has GPyTorch")
    arguments = parser.parse_args()
    environment = os.environ | dict.fromkeys(
        ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"
    )
    for problem in arguments.problems:
        for method in arguments.methods:
            python = arguments.gpytorch if method == "gpytorch" else sys.executable
            job = json.dumps([problem, method, arguments.seeds, arguments.data, arguments.cap])
            subprocess.run([python, "-W", "ignore", __file__, "--job", job], env=environment, check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        measure(*json.loads(sys.argv[2]))
    else:
        main()
