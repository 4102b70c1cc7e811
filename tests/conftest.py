import itertools

import pytest
from helpers import SMALL, sensors, studies_in_process
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "sensors.csv"
    sensors().to_csv(path, index=False)
    return path


@pytest.fixture
def run(table, tmp_path):
    """Run a small simulation. Drawing its report would take most of the time."""
    from flwr_iot import Config
    from flwr_iot.simulation import Run

    numbers = itertools.count()

    def simulate(base=SMALL | {"data": table}, on_round=None, **changes):
        with Run.new(Config(**{**base, "out": tmp_path / f"run-{next(numbers)}", **changes})) as started:
            return started.finish(on_round, report=False)

    return simulate


@pytest.fixture
def no_ray():
    with studies_in_process():
        yield


@pytest.fixture
def messages():
    """Lets a test make Flower messages."""
    from flwr_iot.engines.private import flower_session

    with flower_session(quiet=False):
        yield
