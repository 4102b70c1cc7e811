"""Pages, figures and tables."""


def preload() -> None:
    """Load what a run's report needs. It draws nothing, so it is safe on a thread while the run trains."""
    from . import page, run  # noqa: F401

    page.template()
