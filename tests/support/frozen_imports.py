"""The fork server imports this last, so that its children's collectors leave out the libraries.

Otherwise a child's first full collection walks a million objects, and copies the pages of all.
"""

import gc

gc.collect()
gc.freeze()
