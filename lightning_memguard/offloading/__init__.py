"""Retries an operator that ran out of memory, after moving saved activations out of the way.

Only a storage that autograd alone holds is moved, since moving any other frees nothing. The oldest
goes first, as backward needs it last, and only as much as the failed allocation asked for, doubled
at each further failure. What is then left in place becomes the *budget*, which the rest of the step
keeps to without waiting for a failure.

Most operators simply run again, as do FSDP's ``storage.resize_`` and bringing an activation back.
For random operators and batch norm, the generator and the running statistics are put back first.
"""
