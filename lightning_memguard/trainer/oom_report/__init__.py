"""The facts about a fatal out-of-memory error, and the advice that follows from them.

Holders are found by the leak detector's search, with its limits, from 256 KiB on. A remedy needs a
fifth of the memory behind it, or a tenth for one of the user's objects. One that is about the
failed work itself comes first, and the rest go by size.
"""
