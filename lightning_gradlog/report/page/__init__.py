"""A log as one web page that needs no network."""
