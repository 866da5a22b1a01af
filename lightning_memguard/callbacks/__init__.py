"""The callbacks. Their hooks forward to the packages that decide."""
