"""A project on Flower's classic API, with a scikit-learn model and flwr-iot's BestLocal. The data is synthetic."""

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from sklearn.datasets import make_classification
from sklearn.linear_model import SGDClassifier

from flwr_iot.engines import run_app
from flwr_iot.strategies.classic import BestLocal

CLIENTS = 4
X, Y = make_classification(2500, 8, n_clusters_per_class=1, class_sep=1.5, random_state=0)
*PARTS, TEST = np.array_split(np.arange(len(Y)), CLIENTS + 1)


class Client(NumPyClient):
    def __init__(self, rows):
        self.rows = rows

    def fit(self, parameters, config):
        model = SGDClassifier(max_iter=5, tol=None, learning_rate="constant", eta0=0.01, random_state=0)
        model.fit(X[self.rows], Y[self.rows], *parameters)
        return [model.coef_, model.intercept_], len(self.rows), {}


def accuracy(arrays):
    coefficients, intercept = arrays
    return float(np.mean((X[TEST] @ coefficients[0] + intercept > 0) == Y[TEST]))


def server_fn(context):
    strategy = BestLocal(
        score_fn=accuracy,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters([np.zeros((1, 8)), np.zeros(1)]),
        evaluate_fn=lambda _round, arrays, _config: print(f"Accuracy on synthetic data: {accuracy(arrays):.3f}"),
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=3))


if __name__ == "__main__":
    client_app = ClientApp(lambda context: Client(PARTS[context.node_config["partition-id"]]).to_client())
    run_app(ServerApp(server_fn=server_fn), client_app, CLIENTS)
