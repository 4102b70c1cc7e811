"""HierFAVG (Liu et al., 2020): edge servers average their own clients often, and the cloud averages the edges."""

from ..strategies import Algorithm, Edges


class HierFAVG(Algorithm):
    """Edge servers average their own clients, and the cloud averages the edges, both weighted by rows.

    The paper's κ₁ is the run's local epochs.

    Args:
        edges: How many edge servers share the clients.
        edge_rounds: The paper's κ₂: how many rounds an edge runs for each round of the cloud.
        edge_link: Simulated bytes a second between an edge and the cloud.
    """

    def __init__(self, edges: int = 4, edge_rounds: int = 2, edge_link: float = 1e6) -> None:
        self.edge_tier = Edges(edges, edge_rounds, edge_link)
