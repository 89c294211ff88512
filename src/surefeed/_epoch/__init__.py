"""One pass: schedule batches, take them in order, recover, count, deliver."""
