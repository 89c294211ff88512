"""The way out of a dataset: the parcel, handles, the surroundings, blame."""
