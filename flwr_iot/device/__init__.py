"""One device's work on its own rows, in a simulation and in a deployment alike.

Its `Log` describes and prepares the rows. `Device`, the `NumPyClient`, then fits and personalises, and a `Cohort` runs
any number of devices and evaluates for them all at once. Only the log needs a library that reads tables.
"""
