"""The side of the training process: start, watch and stop workers."""
