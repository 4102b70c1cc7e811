"""From files to a fleet: read, split, partition, encode and audit IoT tables. Nothing here depends on Flower.

Import from the modules. A worker needs only `fleet`, `streams` and `windows`, which load NumPy alone.
"""
