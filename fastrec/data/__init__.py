"""From a `Log` to batches: id maps, packed arrays, splits, features and sampling."""
