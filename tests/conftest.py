import compileall
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.cluster import Cluster

# The same examples on every run, and no time limit that a busy machine could break.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_from_the_users_cluster(tmp_path_factory):
    """Tests never reach a cluster that the environment or a running `crail local` names."""
    with pytest.MonkeyPatch.context() as patch:
        for name in "URL", "TOKEN", "TOKEN_FILE", "TRANSPORT", "LOCATION":
            patch.delenv(f"CRAIL_{name}", raising=False)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _interruptible_children():
    """A shell makes a background job ignore SIGINT, and its children would inherit that."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _compiled_source():
    """Tests start many processes. With PYTHONDONTWRITEBYTECODE, each would compile the source."""
    compileall.compile_dir(Path(__file__).parents[1] / "runtime", quiet=2)


@pytest.fixture
def make_cluster():
    """Starts clusters for one test alone, so it may kill or fill them."""
    clusters = []

    def make(*arguments, **options):
        clusters.append(Cluster(*arguments, **options))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.print_logs()
        cluster.close()
