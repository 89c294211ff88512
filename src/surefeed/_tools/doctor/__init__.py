"""`surefeed doctor`: run a script up to a loader, examine that, and report."""
