"""Records a batch, finds its rows, and cuts it into micro-batches."""
