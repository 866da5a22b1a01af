"""``preflight``: whether a run will fit, found out by running a few steps before the launch.

``scan`` finds the largest batches, ``dry_run`` records their memory and ``state`` undoes that.
``estimate`` extends dry runs to other batch sizes, and ``capacity`` says which of those fit.
"""
