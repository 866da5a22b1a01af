"""``preflight``: whether a run will fit, found out by running a few steps before the launch.

``scan`` keeps the batch with the most elements and the one with the longest rows. ``dry_run``
runs two optimizer steps and two validation batches on them, with the user's device, precision,
accumulation and clipping; what a validation batch leaves behind is counted for the whole epoch.
``curve`` extends dry runs on a few copies of the largest sample to other batch sizes, and
``capacity`` decides whether their allocations fit the limit. ``state`` undoes it all.
"""
