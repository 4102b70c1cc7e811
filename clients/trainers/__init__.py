"""The trainers. Each loads its library only when it is imported."""
