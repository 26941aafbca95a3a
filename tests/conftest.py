import os

# Tests must pass with no model hub in reach.
os.environ["HF_HUB_OFFLINE"] = "1"
