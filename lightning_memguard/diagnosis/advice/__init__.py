"""All advice. Each piece is a function of plain facts, so that none needs torch or a Trainer."""
