"""`ShardStream`: a stream of shards that is shared among ranks and workers, and resumes on any number of them."""
