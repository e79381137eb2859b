"""The backing server, which moves data between the store and a bucket."""
