"""Pages, figures and tables."""


def preload() -> None:
    """Load what a run's report needs. Call it on a thread while the run trains."""
    from . import run  # noqa: F401
