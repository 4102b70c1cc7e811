"""HierFAVG (Liu et al., 2020): edge servers average their own clients often, and the cloud averages the edges."""

from ..strategies import Algorithm, Edges


class HierFAVG(Algorithm):
    """Both tiers take the mean by rows. The paper's κ₁ is the run's local epochs.

    Args:
        edges: How many edge servers share the clients.
        edge_rounds: The paper's κ₂, an edge's own rounds within one of the cloud's.
        edge_link: Simulated bytes a second between an edge and the cloud.
    """

    def __init__(self, edges: int = 4, edge_rounds: int = 2, edge_link: float = 1e6) -> None:
        self.edge_tier = Edges(edges, edge_rounds, edge_link)
