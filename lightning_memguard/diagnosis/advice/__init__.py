"""All advice. Each piece follows from facts that it is given, and needs no Trainer."""
