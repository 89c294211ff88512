"""One pass: hand out work, order results, recover, checkpoint, count, deliver."""
