"""The models. They know nothing of files, devices or processes."""
