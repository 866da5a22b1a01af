"""The facts about a fatal out-of-memory error, and the advice that follows from them."""
